"""Selectors, which choose the endpoints that train in a round."""
