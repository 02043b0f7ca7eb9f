"""Counters of decisions and calls over all processes. They never decrease.

They are computed from rows that the workers write anyway, so counting costs a task nothing and a crash loses no count.
Older rows are folded into stored sums, which keeps reading quick and survives pruning.
"""

import collections
from collections.abc import Sequence
from typing import TypeAlias

import sqlalchemy as sa

from shunter.storage.database import insert_if_absent
from shunter.storage.sql import now, total
from shunter.storage.tables import calls, counters, decisions

Counts: TypeAlias = dict[tuple[str, ...], float]
"""Values by a counter's name and its labels' values. A histogram's bucket is labelled by its index among the bounds."""

CONFIDENCE_BOUNDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0)
LATENCY_BOUNDS_S = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

# A row is folded only when no open transaction can still add an earlier one.
SETTLED_AFTER_S = 60
_LAST_DECISION, _LAST_CALL = ("folded", "decisions"), ("folded", "calls")


def read(connection: sa.Connection) -> Counts:
    counts = collections.defaultdict(float, _stored(connection))
    _add_decisions(connection, counts, decisions.c.id > int(counts.pop(_LAST_DECISION, 0)))
    _add_calls(connection, counts, calls.c.settled_at > counts.pop(_LAST_CALL, 0))
    return dict(counts)


def fold(connection: sa.Connection, after_s: float = SETTLED_AFTER_S) -> None:
    """Add the decisions and calls that are older than `after_s` to the stored sums."""
    add(connection, {_LAST_CALL: 0})  # This locks the row, so only one process folds at a time.
    stored, until = _stored(connection), now(connection) - after_s
    new: Counts = collections.defaultdict(float)
    unfolded = decisions.c.id > int(stored.get(_LAST_DECISION, 0))
    newest = sa.select(sa.func.max(decisions.c.id)).where(unfolded, decisions.c.created_at <= until)
    if last := connection.scalar(newest):
        _add_decisions(connection, new, unfolded & (decisions.c.id <= last))
        new[_LAST_DECISION] = last - stored.get(_LAST_DECISION, 0)
    if until > stored[_LAST_CALL]:
        _add_calls(connection, new, (calls.c.settled_at > stored[_LAST_CALL]) & (calls.c.settled_at <= until))
        connection.execute(counters.update().where(counters.c.key == _LAST_CALL).values(value=until))
    add(connection, new)


def add(connection: sa.Connection, counts: Counts) -> None:
    for key, amount in sorted(counts.items()):
        insert_if_absent(connection, counters, key=key, value=0)
        connection.execute(counters.update().where(counters.c.key == key).values(value=counters.c.value + amount))


def _stored(connection: sa.Connection) -> Counts:
    return {tuple(key): value for key, value in connection.execute(sa.select(counters.c.key, counters.c.value))}


def _add_decisions(connection: sa.Connection, counts: Counts, which: sa.ColumnElement[bool]) -> None:
    groups = decisions.c.model, decisions.c.category, _bucket(decisions.c.confidence, CONFIDENCE_BOUNDS)
    query = sa.select(*groups, sa.func.count(), sa.func.sum(decisions.c.confidence)).where(which).group_by(*groups)
    for model, category, bucket, count, confidence in connection.execute(query):
        counts["decisions", model, category] += count
        counts["confidence", str(bucket)] += count
        counts["confidence_sum",] += confidence


def _add_calls(connection: sa.Connection, counts: Counts, which: sa.ColumnElement[bool]) -> None:
    groups = calls.c.model, calls.c.purpose, calls.c.ending, _bucket(calls.c.latency_s, LATENCY_BOUNDS_S)
    sums = map(total, calls.c["cost", "input_tokens", "output_tokens"])
    latency = sa.func.count(calls.c.latency_s), sa.func.sum(calls.c.latency_s)
    query = sa.select(*groups, sa.func.count(), *latency, *sums).where(which).group_by(*groups)
    rows = connection.execute(query)
    for model, purpose, ending, bucket, count, timed, latency_s, cost, input_tokens, output_tokens in rows:
        counts["outcomes", model, ending] += count
        counts["latency", model, str(bucket)] += timed
        counts["latency_sum", model] += latency_s or 0
        counts["spend", model, purpose] += cost
        counts["tokens", model, "input"] += input_tokens
        counts["tokens", model, "output"] += output_tokens


def _bucket(value: sa.ColumnElement[float], bounds: Sequence[float]) -> sa.Label[int]:
    """Return the index of a value's bucket. The bounds are literals, since PostgreSQL cannot group by bound values."""
    whens = [
        (value <= sa.literal_column(str(bound)), sa.literal_column(str(n), sa.Integer))
        for n, bound in enumerate(bounds)
    ]
    return sa.case(*whens, else_=sa.literal_column(str(len(bounds)))).label("bucket")
