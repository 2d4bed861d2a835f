"""One module for each format of file, and the parts that they share."""
