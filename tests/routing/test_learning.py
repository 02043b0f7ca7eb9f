"""The learned router on synthetic tables whose best routing is known. Every run is seeded."""

import random
import statistics

import pytest
from shunter.routing.learning.evidence import Observation, Sketch
from shunter.routing.learning.pacing import Goal
from shunter.routing.learning.planner import Planner, PlanRequest
from shunter.routing.learning.words import terms_of

from shunter.routing.learning import index
from shunter.routing.learning.serialization import pack, unpack
from shunter.routing.learning.workload import Workload
from shunter.routing.replay.baselines import Baselines
from shunter.routing.replay.run import Recorded, Table, replay
from shunter.tasks.money import Usage
from shunter.tasks.plans.plan import AttemptSummary, Plan
from tests.support.values import MODELS, model

pytestmark = pytest.mark.slow

TEMPLATE = " ".join(f"instruction{n}" for n in range(200))


def synthetic_table(prices, chance, rows=2000, seed=0):
    """`chance(name, topic, row)` is that of a right answer. The last model is the reference."""
    rng, models = random.Random(seed), {name: model(name, price) for name, price in prices.items()}
    sketches, results = [], []
    for row in range(rows):
        topic = rng.choice("ab")
        words = " ".join(f"{topic}{rng.randrange(40)} filler{rng.randrange(2000)}" for _ in range(6))
        sketches.append(Sketch(terms_of(f"{TEMPLATE} {words}"), 300))
        right = {name: rng.random() < chance(name, topic, row) for name in models}
        results.append(
            {
                name: Recorded(
                    AttemptSummary(
                        name, "right" if right[name] else f"wrong{rng.randrange(4)}", 5, m.prices.cost(Usage(300, 5))
                    ),
                    right[name],
                )
                for name, m in models.items()
            }
        )
    return Table(models, list(models)[-1], sketches, results)


@pytest.mark.parametrize(("basis", "target"), [("labels", 0.95), ("agreement", 0.9)])
def test_the_target_holds_and_the_interval_is_honest_while_the_cheap_model_gets_its_own_topic(basis, target):
    table = synthetic_table(
        {"cheap": 1, "best": 20}, lambda name, topic, _: 0.97 if name == "best" or topic == "a" else 0.5
    )
    runs = [replay(table, basis, target, seed) for seed in range(10)]
    assert sum(run.quality() >= target for run in runs) >= 9
    assert sum(run.interval[1] <= run.quality() <= run.interval[2] for run in runs) >= 8
    assert (
        statistics.mean(run.cost() for run in runs) < Baselines(table, basis).at(target)["best random mix"].cost - 0.1
    )
    assert statistics.mean(run.cost(slice(100, 200)) - run.cost(slice(100)) for run in runs) < 0


def test_a_labelling_batch_with_a_good_cheap_model_ends_under_a_tenth():
    table = synthetic_table(
        {"cheap": 1, "middle": 8, "best": 30}, lambda name, *_: 0.99 if name == "cheap" else 0.98, rows=6000
    )
    run = replay(table, "labels", 0.98, 0)
    assert (run.quality() >= 0.98, run.cost() < 0.1) == (True, True), run.cost()


def test_two_cheap_models_that_agree_make_a_cascade():
    run = replay(
        synthetic_table({"one": 1, "two": 1.5, "best": 40}, lambda name, *_: 0.98 if name == "best" else 0.8),
        "labels",
        0.97,
        0,
    )
    assert "if they agree" in run.plans.most_common(1)[0][0]
    assert (run.quality() >= 0.97, run.cost() < 0.6) == (True, True)


@pytest.mark.parametrize("basis", ["labels", "agreement"])
def test_where_nothing_can_be_saved_little_is_wasted(basis):
    chances = {"useless": 0.1, "near": 0.3, "pricier": 0.9, "best": 0.9}
    run = replay(
        synthetic_table({"useless": 3, "near": 9, "pricier": 30, "best": 10}, lambda name, *_: chances[name]),
        basis,
        0.99,
        0,
    )
    assert run.cost() <= 1.05


def test_models_at_one_price_with_different_strengths_beat_the_best_of_them():
    table = synthetic_table(
        {"other": 10, "best": 10}, lambda name, topic, _: 0.95 if (name == "best") == (topic == "a") else 0.5, 4000
    )
    runs = [replay(table, "labels", 0.98, seed) for seed in range(3)]
    assert statistics.mean(run.quality() for run in runs) > 1.05
    assert max(run.cost() for run in runs) <= 1.05


@pytest.mark.parametrize("basis", ["labels", "agreement"])
def test_quality_recovers_within_500_tasks_of_the_cheap_model_turning_bad(basis):
    table = synthetic_table(
        {"cheap": 1, "best": 20}, lambda name, _, row: 0.3 if name == "cheap" and row >= 2000 else 0.99, 4000
    )
    run = replay(table, basis, 0.95, 0, shuffle=False)
    assert run.cost(slice(1000, 2000)) < 0.3
    assert run.quality(slice(2500, 3000)) >= 0.95


def test_labels_on_a_few_rows_are_enough():
    table = synthetic_table(
        {"cheap": 1, "best": 20}, lambda name, topic, _: 0.97 if name == "best" or topic == "a" else 0.5, 4000
    )
    runs = [replay(table, "labels", 0.93, seed, labelled=300) for seed in range(5)]
    assert sum(run.quality() >= 0.93 for run in runs) >= 4
    assert all(run.interval[1] <= run.quality() and run.cost() < 0.6 for run in runs)


def test_a_stray_row_without_a_label_does_not_undo_the_savings():
    table = synthetic_table({"cheap": 1, "best": 20}, lambda *_: 0.99, rows=1000)
    assert replay(table, "labels", 0.9, 0, labelled=999).cost() < 0.25


def trained_workload(tasks=100):
    workload = Workload("large", "agreement")
    workload.use(MODELS)
    sketches = [Sketch(terms_of(f"{'red green' if n % 2 else 'tin zinc'} word{n}"), 10) for n in range(tasks)]
    plan = Plan("large", shadows=("small",), basis="agreement", measurable=True)
    for n, sketch in enumerate(sketches):
        summaries = {"small": AttemptSummary("small", "ab"[n % 2], 5, 1), "large": AttemptSummary("large", "a", 5, 9)}
        workload.learn(1, [Observation(n, sketch, plan, summaries)])
    workload.repace(1, Goal(0.9, 1000))
    return workload, sketches


def test_neighbours_tell_where_a_model_lost():
    workload, sketches = trained_workload()
    features, signatures = workload.evidence.describe(sketches[:2])
    good, bad = workload.evidence.index.nearby_losses(signatures)[:, 1]
    assert good < 0 < bad == features[1, 1, -1]


def test_the_index_is_bounded_and_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(index, "CAPACITY", 5)
    assert trained_workload(8)[0].evidence.index.tasks.tolist() == [3, 4, 5, 6, 7]


def test_what_was_learned_plans_the_same_after_storage_and_damage_is_noticed():
    workload, sketches = trained_workload()
    loaded = unpack(pack(workload))
    loaded.use(MODELS)
    before, after = (
        Planner(w, 1, Goal(0.9, 1000), [PlanRequest(sketches[0])]).plan(0, random.Random(0)) for w in (workload, loaded)
    )
    assert (before, before.stages) == (after, ("small",))
    with pytest.raises(ValueError, match="damaged"):
        unpack(pack(workload)[:-9])


def test_a_revised_score_replaces_what_was_learned():
    workload, sketches = trained_workload(2)
    plan = Plan("large", shadows=("small",), basis="agreement", measurable=True)
    before = {"small": AttemptSummary("small", "b", 5, 1), "large": AttemptSummary("large", "a", 5, 9)}
    after = {"small": AttemptSummary("small", "b", 5, 1, score=1), "large": AttemptSummary("large", "a", 5, 9, score=0)}
    workload.learn(1, [Observation(1, sketches[1], plan, after, before)])
    assert workload.evidence.index.losses[:, 1].tolist() == [0, -1]
    assert workload.evidence.losses.xy[0, 0, 0] == pytest.approx(-1, abs=0.01)
    assert workload.tracker(1).quality_estimate.tasks == 2
