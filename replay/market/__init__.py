"""Books, trades and trading hours, and the rules that turn books into events."""
