"""The controller's half of secure aggregation."""
