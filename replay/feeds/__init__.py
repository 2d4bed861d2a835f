"""The JSON messages of exchanges, for files and for Kafka alike."""
