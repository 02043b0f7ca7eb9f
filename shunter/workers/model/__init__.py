"""A model's worker, which makes live calls. `run.py` has a call's whole life, and the other files have its steps.

`claim.py` takes a task, `prepare.py` and `budget.py` build the prompt and reserve its cost, and `send.py` calls the
provider. `complete.py` settles the cost, and `advance.py` accepts the reply or escalates.
"""
