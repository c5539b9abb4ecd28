"""Finding and recording changes to a run's settings, code and data when it is run again."""
