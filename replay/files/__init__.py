"""Recorded books and trades: file formats, column inference and merging by time."""
