"""HTTP: the API, the metrics and the status page."""
