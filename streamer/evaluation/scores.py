"""Moved to `daily`."""

from streamer.evaluation.daily import StoredScores, daily_scores, stored_scores

__all__ = ["StoredScores", "daily_scores", "stored_scores"]
