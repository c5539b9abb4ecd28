"""Talking to the Globus Compute service: login, submits, polls and its rate limit."""
