"""A site's half of secure aggregation. It keeps nothing in memory from one call to the next."""
