"""From books and trades to predictions and scores. Nothing here does I/O."""
