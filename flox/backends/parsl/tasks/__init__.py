"""The tasks: queueing them until a worker is free, and packing them for it."""
