"""Statements about money: the ledger of calls, and the budgets."""
