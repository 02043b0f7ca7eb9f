"""Reading and writing `.xlsx` workbooks, through the optional openpyxl."""

import importlib.util

from shunter.tasks.errors import InputError

MAX_ROWS = 1_048_575
"""The rows that fit on a worksheet, below the header."""
RECEIPT_SHEET = "Receipt"


def require_extra() -> None:
    if not importlib.util.find_spec("openpyxl"):
        raise InputError("Workbooks need Shunter's 'excel' extra; run: pip install openpyxl")
