"""Differential privacy, for the controller and for a site alike."""
