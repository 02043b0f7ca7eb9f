"""A model's worker. `run.py` has a call's whole life, and the other files its steps."""
