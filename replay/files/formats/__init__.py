"""Files that are no single table: FI-2010, LOBSTER and captures of exchanges."""
