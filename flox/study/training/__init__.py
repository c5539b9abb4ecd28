"""From tables to a model: the shared encoding, the test split, and the client that applies them."""
