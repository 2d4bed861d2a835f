"""Kafka as a source of books and trades, and as the destination of predictions.

Begin with `source`, which has the serving loop. `client` says what that needs of a client library,
and `librdkafka` and `kafka_python` provide it.
"""
