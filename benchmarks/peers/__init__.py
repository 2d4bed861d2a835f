"""What a user could train instead."""
