"""A store as one HTML file."""
