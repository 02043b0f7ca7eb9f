"""Measuring the router on a table of recorded results, with no call to any model."""
