"""What `flox endpoint init` writes, and checks before it does."""
