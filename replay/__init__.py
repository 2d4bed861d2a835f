"""Market data at rest: books, their file formats, the book builder, the simulator and pacing."""
