"""Changing models: triggers, the queue of requests, the trainer, and bases."""
