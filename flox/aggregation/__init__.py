"""Aggregators, which combine a round's updates into one, and the arithmetic that they share."""
