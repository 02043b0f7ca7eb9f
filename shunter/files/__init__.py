"""Batch files, as people really save them."""
