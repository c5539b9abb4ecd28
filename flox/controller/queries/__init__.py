"""What the controller asks endpoints outside the rounds of training."""
