"""The progress of a run while it goes on, shown in a notebook, a terminal or a log."""
