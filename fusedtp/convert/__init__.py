"""`parallelize`. Private."""
