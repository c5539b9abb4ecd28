"""Schedules, which decide when tasks go out and which updates make a round."""
