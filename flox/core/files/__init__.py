"""Writing files so that a crash leaves them whole, and reading ones that may be damaged."""
