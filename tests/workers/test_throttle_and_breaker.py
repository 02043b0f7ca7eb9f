"""The shared state of a model's workers, with time as an argument."""

import pytest

from shunter.providers.base import Fault, Remedy
from shunter.providers.limits import allowance
from shunter.workers.model.breaker import STRIKES, Breaker
from shunter.workers.model.throttle import Throttle, amounts

DOWN = Fault(Remedy.RETRY, "server_error", "")


def starts(throttle, tokens, seconds=120):
    times = []
    for step in range(seconds * 200):
        while not throttle.wait_s(now := 1000 + step / 200):
            throttle.spend(now, amounts(1, tokens, 0))
            times.append(now)
    return times


@pytest.mark.parametrize(
    "limits", [{"requests": 1200}, {"tokens": 120_000}, {"requests": 9999, "input-tokens": 120_000}]
)
def test_every_minute_uses_most_of_the_limit_and_no_more(limits):
    times = starts(Throttle(announced=limits), tokens=100)
    counts = [sum(begin <= time < begin + 60 for time in times) for begin in range(1000, 1060, 10)]
    assert 0.93 * 1200 < min(counts) <= max(counts) <= 1200


def test_the_lower_of_the_configured_and_the_announced_limit_counts():
    assert Throttle({"requests": 5, "tokens": 900}, {"requests": 9, "tokens": 7}).limits == {"requests": 5, "tokens": 7}


def test_a_corrected_limit_does_not_keep_the_old_ones_wait():
    throttle = Throttle({"tokens": 30})
    throttle.spend(1000, amounts(1, 9500, 0))
    throttle.set_limits(1000, {"tokens": 300_000}, {})
    assert throttle.wait_s(1000) == pytest.approx(2)


def test_waits_of_2_15_and_30_seconds_are_each_honoured_and_a_shorter_one_cuts_none_short():
    throttle, now = Throttle(), 1000
    for retry_after_s in (2, 15, 30):
        throttle.refused(now, now, retry_after_s, in_flight=1)
        throttle.refused(now, now, 1, in_flight=1)
        assert throttle.wait_s(now) == retry_after_s
        now += retry_after_s


def test_refusals_of_one_round_cut_the_width_once_and_it_grows_back():
    throttle = Throttle()
    for _ in range(9):
        throttle.refused(1001, 1000, None, in_flight=20)
    assert (throttle.slots(1001), throttle.wait_s(1001), throttle.slots(1101)) == (14, 0, 24)
    throttle.refused(1002, 1001.5, None, in_flight=1)
    assert (throttle.slots(1002), throttle.wait_s(1002)) == (1, 1)


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"limit": "60", "remaining": "0", "reset": "1.5s"}, ({"requests": 60}, 1.5)),
        ({"limit": "60", "remaining": "0", "reset": "20ms"}, ({"requests": 60}, 0.02)),
        ({"limit": "60", "remaining": "0", "reset": "6m0s"}, ({"requests": 60}, 60)),
        ({"limit": "60", "remaining": "0", "reset": "2999-01-01T00:00:00Z"}, ({"requests": 60}, 60)),
        ({"limit": "60", "remaining": "1", "reset": "9s"}, ({"requests": 60}, 0)),
        ({"limit": "60", "remaining": "0", "reset": "soon"}, ({"requests": 60}, 0)),
        ({"limit": "-1", "remaining": "0", "reset": "9s"}, ({}, 0)),
    ],
)
def test_headers_are_read_and_odd_ones_ignored(headers, expected):
    assert allowance({f"x-ratelimit-{name}-requests": value for name, value in headers.items()}) == expected


def test_a_breaker_opens_on_a_run_of_failures_and_only_a_newer_call_closes_it():
    breaker = Breaker()
    for answered_between in (True, False):
        for _ in range(STRIKES - 1):
            breaker.failed(10, 9, DOWN, 1)
        if answered_between:
            breaker.responded(10, 9, answered=True)
    assert breaker.down_since is None
    breaker.failed(10, 9, DOWN, 1)
    breaker.responded(11, 9, answered=True)
    assert (breaker.down_since, breaker.confirmed) == (10, False)
    breaker.responded(13, 12, answered=True)
    for _ in range(STRIKES):
        breaker.failed(14, 9, DOWN, 1)
    assert breaker.down_since is None


def test_a_larger_batch_waits_longer_for_a_model_but_not_into_its_deadline():
    breaker = Breaker(down_since=0, confirmed=True)
    assert [breaker.waited_out(100, rows, None, None) for rows in (0, 2000, 2001)] == [True, True, False]
    assert [breaker.waited_out(100, 50_000, deadline, None) for deadline in (400, 401)] == [True, False]
