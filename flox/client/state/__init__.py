"""Arrays that stay at an endpoint from round to round."""
