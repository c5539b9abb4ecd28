"""Regression and survival from sums over the sites."""
