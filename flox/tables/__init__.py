"""Reading tables as people save them, and keeping them parsed for the next task."""
