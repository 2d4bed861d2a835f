"""What the columns of a table mean: its levels, its time and its symbols."""
