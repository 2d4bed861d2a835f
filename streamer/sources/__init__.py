"""Where books and trades come from: Kafka and files."""
