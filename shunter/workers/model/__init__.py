"""A model's worker. `starter.py` opens calls, `caller.py` makes one, and `settler.py` stores their ends."""
