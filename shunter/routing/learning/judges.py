"""Checking a cheaper judge against the reference's verdicts, before its own verdicts count."""

import random
from typing import NamedTuple

_FEWEST_PASSED, _FEWEST_FAILED = 20, 5
_LEAST_AGREEMENT = 0.9
_SPOT_CHECKS = 0.1
_MEMORY = 0.98


class JudgeRecord(NamedTuple):
    """The replies that the reference passed and failed, and on how many of each the cheaper judge agreed.

    They are counted apart because most replies pass, so a judge that passes everything would agree on most.
    """

    passed: float = 0
    agreed_on_passed: float = 0
    failed: float = 0
    agreed_on_failed: float = 0

    def noting(self, by_reference: float, by_judge: float) -> "JudgeRecord":
        agreed = by_reference == by_judge
        if by_reference:
            return self._replace(
                passed=_MEMORY * self.passed + 1, agreed_on_passed=_MEMORY * self.agreed_on_passed + agreed
            )
        return self._replace(
            failed=_MEMORY * self.failed + 1, agreed_on_failed=_MEMORY * self.agreed_on_failed + agreed
        )

    @property
    def is_trusted(self) -> bool:
        return (
            round(self.passed) >= _FEWEST_PASSED
            and round(self.failed) >= _FEWEST_FAILED
            and min(self.agreed_on_passed / self.passed, self.agreed_on_failed / self.failed) >= _LEAST_AGREEMENT
        )


def choose_judges(
    wanted: str | None, reference: str, record: JudgeRecord, rng: random.Random
) -> tuple[str | None, str | None]:
    """Return the judge whose verdict will count, and the judge, if any, that is asked too in order to check it."""
    if wanted in (None, reference) or (record.is_trusted and rng.random() >= _SPOT_CHECKS):
        return wanted, None
    return reference, wanted
