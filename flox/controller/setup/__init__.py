"""A controller's arguments, and the checks that they pass before anything runs."""
