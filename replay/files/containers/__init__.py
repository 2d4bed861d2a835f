"""Files as tables: each container gives rows and named columns, whatever they mean."""
