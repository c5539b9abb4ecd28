"""What a run writes down: rows, scores, failures and the privacy that it has spent."""
