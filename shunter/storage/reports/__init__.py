"""Statements that read results, progress, receipts and counters."""
