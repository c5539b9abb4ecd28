"""Running one task as calls of the registered function, and moving its weights each way."""
