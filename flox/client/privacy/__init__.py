"""What an endpoint does for differential privacy, be it for its policy or for the trainer."""
