import math

import pytest
import sqlalchemy as sa

from shunter.storage import batches, budgets, bulk, counting, grouping, ledger, lifecycle, results
from shunter.storage.sql import Packed
from shunter.storage.tables import counters, tasks, works
from shunter.tasks.files import intake
from shunter.tasks.outcome import Ending, Failure
from shunter.tasks.visits import missed
from tests.storage.conftest import ANSWER
from tests.support.project import rows
from tests.support.values import MODELS

AWKWARD = "nul \x00, half \ud83d, 'quotes\" \\ %(x)s :name ? é😀 \x7f"
CHANGES = (
    lambda connection, ref: lifecycle.succeed(connection, ref, "small", ANSWER, 2**40),
    lambda connection, ref: lifecycle.forward(connection, ref, "é'", {"a": missed("a", Failure("x", AWKWARD))}),
    lambda connection, ref: lifecycle.postpone(connection, ref, 1000, 2),
    lambda connection, ref: lifecycle.reroute(connection, ref, "small", ("small",), Failure("x", AWKWARD), None),
    lambda connection, ref: lifecycle.take_step(connection, ref, "small", pinned=True),
    lambda connection, ref: lifecycle.fail(connection, ref, Failure("x", AWKWARD)),
)
UNTIMED = [c for c in tasks.c if c.name not in ("id", "since") and not c.name.endswith("_at")]


def test_changes_made_together_store_what_they_would_alone(store):
    for _ in range(3 * len(CHANGES)):
        store.add()
    running = store.running()
    for change, ref in zip(CHANGES, running, strict=False):
        assert store.do(change, ref)
    rest = running[len(CHANGES) :]
    with store.database.write() as connection, grouping.together(connection, lifecycle.lock(connection, rest)):
        assert all([CHANGES[n // 2](connection, ref) for n, ref in enumerate(rest)])  # noqa: C419

    with store.database.read() as connection:
        rows = connection.execute(sa.select(*UNTIMED).order_by(tasks.c.id)).all()
    assert rows[len(CHANGES) :] == [row for row in rows[: len(CHANGES)] for _ in range(2)]


def test_in_a_group_a_stale_ticket_changes_nothing_and_a_second_change_follows_the_first(store):
    store.add(), store.add()
    lost, held = store.running()
    store.do(lifecycle.postpone, lost, 1000, 1)
    with store.database.write() as connection, grouping.together(connection, lifecycle.lock(connection, [lost, held])):
        assert not lifecycle.succeed(connection, lost, "small", ANSWER, 0)
        assert lifecycle.forward(connection, held, "small", {})
        assert not lifecycle.succeed(connection, held, "small", ANSWER, 0)
        assert lifecycle.claim(connection, held._replace(epoch=held.epoch + 1), 1000)
    assert store.states() == ["scheduled", "running"]


def test_a_group_that_fails_leaves_nothing_for_the_next_transaction(store):
    def failing():
        with store.database.write() as connection, grouping.together(connection, [ref]):
            lifecycle.succeed(connection, ref, "small", ANSWER, 0)
            raise LookupError

    store.add()
    (ref,) = store.running()
    with pytest.raises(LookupError):
        failing()
    store.do(grouping.flush)
    assert store.states() == ["running"]


def test_a_purse_counts_each_call_of_a_group_and_sees_those_opened_before_it(store):
    ids = [store.add() for _ in range(3)]
    store.running()
    with store.database.write() as connection, grouping.together(connection, ()):
        (budget,), rows = budgets.lock(connection, 0, {}, 1000).values(), list(ledger.new_rows(connection, 3))
        for row, task in zip(rows, ids, strict=True):
            ledger.open_call(connection, row, task, MODELS["small"], 100, "answer", [budget])
        assert budgets.in_flight(connection, budget) == 300
    store.do(ledger.settle, {row: ledger.Settlement(Ending.ANSWERED, 7, 1, ()) for row in rows[:2]})
    assert store.do(budgets.lock, 0, {}, 1000)[None].committed == 114
    assert [store.do(results.result, task).cost_usd for task in ids] == [7e-9, 7e-9, 0]


@pytest.mark.parametrize("count", [1, 4, 57, 111])
def test_any_number_of_rows_goes_in_whole(store, count):
    rows = [{"key": f"{n} é'%s?", "version": 2**40 + n, "data": bytes([n, 0, 92, 255])} for n in range(count)]
    store.do(bulk.insert, works, rows, entries=3)
    with store.database.read() as connection:
        stored = connection.execute(sa.select(works).order_by(works.c.version)).all()
    assert [row._asdict() for row in stored] == [row | {"entries": 3} for row in rows]


@pytest.mark.parametrize("value", [AWKWARD, {"text": AWKWARD}, {"text": "é😀\x00", "n": [2**70, 0.1, None]}, 0, None])
def test_packed_columns_come_back_as_they_were_stored(store, value):
    store.add()
    store.do(sa.Connection.execute, tasks.update().values(reason=value, score=0.98, tokens=None))
    packed = Packed(*tasks.c["reason", "score", "tokens"])
    assert packed.read(store.do(sa.Connection.scalar, sa.select(packed.column))) == (value, 0.98, None)


def test_rows_too_large_for_one_document_are_stored_and_changed_all_the_same(store, monkeypatch):
    monkeypatch.setattr(bulk, "LONGEST_DOCUMENT", 10)
    monkeypatch.setattr(intake, "_CHARS_AT_ONCE", 300)
    store.do(batches.release, store.batch(rows(7)))
    assert all(map(store.succeed, store.running()))
    assert [(row.id, row.result.text) for row in results.rows(store.database, 1)] == [
        (r["id"], "Wren") for r in rows(7)
    ]


def test_an_infinite_number_does_not_cost_a_group_its_other_rows(store):
    store.do(bulk.insert, counters, [{"key": "a", "value": 1.0}, {"key": "b", "value": math.inf}])
    assert store.do(counting.read) == {("a",): 1, ("b",): math.inf}
