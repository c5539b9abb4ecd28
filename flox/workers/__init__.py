"""Worker processes: starting them, talking to them, and keeping their tasks apart."""
