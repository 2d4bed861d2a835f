"""Serving: the partitions of a process, their symbols and their commits."""
