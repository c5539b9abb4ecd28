"""Losses and metrics that depend neither on the batch size nor on the split among endpoints."""
