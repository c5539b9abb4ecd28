"""Counts, means and quantiles, from which a site leaves out what rests on too few rows."""
