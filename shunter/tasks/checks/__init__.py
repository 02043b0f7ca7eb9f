"""Checking a reply: reading its answer, and matching it against a JSON schema or a regular expression."""
