"""The daemon: partitions, the loop that feeds them, and what changes their models."""
