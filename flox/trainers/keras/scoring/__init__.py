"""Scores of a Keras model that depend neither on the batches nor on the endpoints."""
