"""Kafka: one thin seam over two clients, and the loops that consume and publish above it."""
