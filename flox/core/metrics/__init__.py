"""Metrics that are no mean over rows, and so come from counts summed over endpoints."""
