import collections
import random
from dataclasses import replace

import pytest

from shunter.routing import index
from shunter.routing.constraints import NoModelFitsError
from shunter.routing.decide import decide, decide_blind
from shunter.routing.situation import Situation
from shunter.routing.snapshot import Snapshot
from shunter.tasks.decision import Decision
from shunter.tasks.outcome import Outcome
from tests.support.values import MODELS, model, request, with_image

HARD = "Prove that the sum of two odd integers is even."


def outcomes(name, scores, text=HARD, latency_s=1.0, category="reasoning"):
    return [Outcome(n, name, category, index.signature(text), True, latency_s, 50, s) for n, s in enumerate(scores)]


def decision(asked, learned=(), models=MODELS, seed=0, **situation):
    return decide(Situation(asked, models, "large", **situation), Snapshot().learn(learned), random.Random(seed))


def test_with_no_evidence_easy_tasks_go_cheap_and_hard_ones_to_the_reference():
    easy, hard = decision(request()), decision(request(HARD))
    assert (easy.model, hard.model) == ("small", "large")
    assert "unmeasured" in easy.reason


@pytest.mark.parametrize(("right", "quality", "chosen"), [(95, 0.98, "small"), (60, 0.98, "large"), (60, 0.5, "small")])
def test_the_cheapest_model_that_holds_the_target_wins(right, quality, chosen):
    learned = outcomes("small", [1] * right + [0] * (100 - right), "x") + outcomes("large", [1] * 90 + [0] * 10, "x")
    assert decision(request(HARD), learned, quality=quality).model == chosen


def test_similar_past_tasks_outweigh_the_categorys_mean():
    trains, dice = "Calculate when the two trains meet on the line", "Solve for the odds that three dice show a six"
    learned = (
        outcomes("small", [1] * 40, trains)
        + outcomes("small", [0] * 40, dice)
        + outcomes("large", [1, 1, 1, 0] * 20, "x")
    )
    near_trains = decision(request(f"{trains} today"), learned)
    assert (near_trains.model, decision(request(f"{dice} today"), learned).model) == ("small", "large")
    assert near_trains.chosen.neighbours == 32


def test_the_stored_probability_is_the_real_one():
    made = [decision(request(HARD), seed=seed, will_be_scored=True) for seed in range(1000)]
    for (_, probability), count in collections.Counter((d.model, d.probability) for d in made).items():
        assert count / 1000 == pytest.approx(probability, abs=0.05)
    assert {d.model for d in made} == {"small", "large"}


@pytest.mark.parametrize(
    ("fields", "small", "why"),
    [
        ({"exclude_models": "small"}, {}, "exclude_models"),
        ({"messages": with_image("Name it.")}, {"capabilities": frozenset({"json"})}, "lacks the capability vision"),
        ({"capabilities": "json"}, {"capabilities": frozenset()}, "lacks the capability json"),
        ({"max_tokens": 999}, {"context_window": 1000}, "context window of 1,000"),
        ({"max_latency_s": 2}, {}, "takes 5 s at p95, over max_latency_s of 2"),
        ({"min_quality": 0.8}, {}, "too few scored replies"),
    ],
)
def test_each_constraint_rules_a_model_out(fields, small, why):
    models = MODELS | {"small": replace(MODELS["small"], **small)}
    made = decision(request(**fields), outcomes("small", [None] * 9, latency_s=5), models)
    assert (made.model, made.alternatives) == ("large", ())
    assert why in dict(made.ruled_out)["small"]


def test_a_maximum_cost_can_rule_out_the_reference_and_counts_what_was_spent():
    assert decision(request(HARD, max_cost_usd=0.001)).model == "small"
    with pytest.raises(NoModelFitsError, match="small could cost"):
        decision(request(HARD, max_cost_usd=0.001), spent=900_000)


def test_when_no_model_fits_each_has_its_reason():
    with pytest.raises(
        NoModelFitsError, match=r"small is in exclude_models; large has a quality of 0\.50, under min_q"
    ):
        decision(request(HARD, exclude_models="small", min_quality=0.9), outcomes("large", [0, 1] * 10))


def test_a_named_model_is_obeyed_but_still_constrained():
    assert decision(request(model="large")).model == "large"
    with pytest.raises(NoModelFitsError, match="max_cost_usd"):
        decision(request(model="large", max_cost_usd=0.001))


def test_a_decision_has_three_alternatives_at_most_and_survives_storage():
    made = decision(request(), models=MODELS | {f"m{n}": model(f"m{n}", n) for n in (5, 4, 3, 2)})
    assert [other.model for other in made.alternatives] == ["m2", "m3", "m4"]
    assert Decision.from_json(made.to_json()) == made


def test_routing_blind_takes_the_reference_within_the_constraints():
    assert decide_blind(Situation(request(), MODELS, "large")).model == "large"
    assert decide_blind(Situation(request(exclude_models="large"), MODELS, "large")).model == "small"


def test_a_profile_has_real_percentiles_and_keeps_failures_out_of_quality():
    timed = [outcomes("small", [1], latency_s=seconds)[0] for seconds in range(1, 101)]
    profile = Snapshot().learn(timed).learn([Outcome(0, "small", "reasoning", b"", False)] * 25).profile("small")
    assert (profile.median_latency_s, profile.p95_latency_s, profile.success_rate) == (50.5, 95, 0.8)
    assert profile.quality["reasoning"].value == 1


def test_a_revised_score_replaces_the_old_one_in_profile_and_index():
    (first,) = outcomes("small", [1])
    before = Snapshot().learn([first])
    after = before.learn([Outcome(0, "small", "reasoning", first.signature, None, score=0.25, previous_score=1)])
    assert (after.profile("small").quality["reasoning"].value, after.profile("small").calls) == (0.25, 1)
    assert [[n.score for n in s.index.neighbours(first.signature)] for s in (before, after)] == [[1], [0.25]]


def test_the_index_is_bounded_and_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(index, "CAPACITY", 5)
    assert Snapshot().learn(outcomes("small", [1] * 8)).index.entries["task"].tolist() == [3, 4, 5, 6, 7]


def test_a_snapshot_survives_storage_and_damage_is_noticed():
    snapshot = Snapshot().learn(outcomes("small", [1, 0, None]))
    loaded = Snapshot.from_bytes(1, snapshot.to_bytes())
    assert (loaded.profiles, loaded.index.entries.tobytes()) == (snapshot.profiles, snapshot.index.entries.tobytes())
    with pytest.raises(ValueError, match="buffer size"):
        Snapshot.from_bytes(1, snapshot.to_bytes()[:-1])
