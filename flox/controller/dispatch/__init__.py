"""Sending operations to endpoints, and following each task to its end."""
