"""The user's model: building it, and which of its tensors are shared."""
