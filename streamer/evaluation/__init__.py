"""Evidence from a store: its scores, the report, and comparisons with other stores."""
