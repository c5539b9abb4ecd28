"""The fingerprint of the files from which a task loaded its data."""
