"""The daemon's HTTP face: the status, the metrics, the operator's actions and the page."""
