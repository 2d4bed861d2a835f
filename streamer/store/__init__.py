"""The store: one folder of write-once files that replicas share."""
