"""Kafka as a source of books and trades, and as the destination of predictions.

`loop` holds the serving loop, and `feed` turns messages into batches. `client` says what they
need of a client library, and `librdkafka` and `kafka_python` provide that.
"""
