"""Following the user's loss and metrics through PyTorch's function calls."""
