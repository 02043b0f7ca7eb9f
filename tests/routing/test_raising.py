"""The quote for raising a finished batch's quality."""

from shunter.routing.batch.raising import RiskGroup, repairs_for


def test_a_higher_quality_is_never_quoted_fewer_rows_on_a_small_batch():
    groups = [RiskGroup(0.03, 241, 241_000)]
    quoted = [repairs_for(quality, groups, 0, 300)[0] for quality in (0.9, 0.95, 0.98, 0.99, 1)]
    assert quoted == sorted(quoted)
