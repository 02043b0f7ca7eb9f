"""Statements that store and fetch batches, conversations, API keys, files and what the router has learned."""
