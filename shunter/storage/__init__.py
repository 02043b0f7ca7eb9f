"""The tables, and each change of state as a guarded statement. SQL is the truth about every task."""
