"""Any table of books: what its columns mean, and the books that its rows make."""
