"""The database: its tables, and the SQL statements that read and change them.

SQL is the source of truth for every task, and each change of state is a guarded statement.
"""
