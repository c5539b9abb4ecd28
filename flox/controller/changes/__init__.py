"""Telling whether a run is asked the same question as before, and recording it if not."""
