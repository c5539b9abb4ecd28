"""The scheduler's jobs: their scripts, and submitting, following and cancelling them."""
