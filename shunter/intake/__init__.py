"""Checking what a producer submits, a task or a whole file, before anything is stored or spent."""
