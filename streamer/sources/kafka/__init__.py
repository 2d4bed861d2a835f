"""Kafka as a source of books and trades, and as the destination of predictions.

`source` holds the serving loop. `client` says what it needs of a client library, and `librdkafka`
and `kafka_python` provide that.
"""
