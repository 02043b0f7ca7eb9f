"""The router's own learning and planning, run over a table of recorded results."""

import collections
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shunter.routing.learning.evidence import Observation, Sketch
from shunter.routing.learning.pacing import Goal
from shunter.routing.learning.planner import Planner, PlanRequest
from shunter.routing.learning.workload import Workload
from shunter.tasks.checks.comparison import Measure
from shunter.tasks.model import Model
from shunter.tasks.plans.plan import AttemptSummary, Basis
from shunter.tasks.plans.quality import agreement

DELAY = 32
"""This many tasks are planned together, and nothing is learned from them until all have ended."""


class Recorded(NamedTuple):
    """What one model did on one prompt. The router sees it only after paying for the call."""

    summary: AttemptSummary
    score: float
    as_good: bool = True
    """What a perfect judge says of its free text: whether its recorded score is at least the reference's."""
    judge_cost: int = 0

    @property
    def cost(self) -> int:
        return self.summary.cost

    def judged(self) -> AttemptSummary:
        return replace(self.summary, judged=float(self.as_good), cost=self.cost + self.judge_cost)


@dataclass(frozen=True, slots=True)
class Table:
    models: Mapping[str, Model]
    reference: str
    sketches: Sequence[Sketch]
    results: Sequence[Mapping[str, Recorded]]
    measure: Measure = "rows"

    def merit(self, row: int, model: str, basis: Basis) -> float:
        """Return a reply's score: against the expected answer under labels, and otherwise against the reference's."""
        own, reference = self.results[row][model], self.results[row][self.reference]
        return own.score if basis == "labels" else agreement(own.judged(), reference.summary, self.measure) or 0


@dataclass(slots=True)
class Run:
    """One pass over a table. The lists have an entry for each row, in the order in which they ran."""

    costs: list[int] = field(default_factory=list)
    merits: list[float] = field(default_factory=list)
    reference_costs: list[int] = field(default_factory=list)
    reference_merits: list[float] = field(default_factory=list)
    plans: collections.Counter[str] = field(default_factory=collections.Counter)
    interval: tuple[float, float, float] = (0, 0, 0)
    """The receipt's estimate of quality, and the ends of its 95% interval."""

    def cost(self, rows: slice = slice(None)) -> float:
        return sum(self.costs[rows]) / (sum(self.reference_costs[rows]) or 1)

    def quality(self, rows: slice = slice(None)) -> float:
        return sum(self.merits[rows]) / (sum(self.reference_merits[rows]) or 1)


def replay(
    table: Table, basis: Basis, quality: float, seed: int, *, labelled: int | None = None, shuffle: bool = True
) -> Run:
    """Route a table from a cold start. If `labelled` is given, only that many rows have a label, and they run first."""
    rng, order = random.Random(seed), list(range(len(table.results)))
    if shuffle:
        rng.shuffle(order)
    measurable = len(order) if labelled is None or basis != "labels" else min(labelled, len(order))
    goal = Goal(quality, len(order), len(order) - measurable)
    workload, run, next_pace = Workload(table.reference, basis), Run(), 0
    workload.use(table.models)
    for start in range(0, len(order), DELAY):
        rows = order[start : start + DELAY]
        requests = [
            PlanRequest(table.sketches[row], start + n < measurable, judge=table.reference, measure=table.measure)
            for n, row in enumerate(rows)
        ]
        planner = Planner(workload, 1, goal, requests)
        observations = []
        for n, row in enumerate(rows):
            plan, results = planner.plan(n, rng), table.results[row]
            summaries: dict[str, AttemptSummary] = {}
            while (step := plan.next(summaries)).action != "serve":
                result = results[step.model]
                known_score = result.score if basis == "labels" and plan.measurable else None
                summaries[step.model] = result.judged() if step.judge else replace(result.summary, score=known_score)
            run.costs.append(sum(summary.cost for summary in summaries.values()))
            run.merits.append(table.merit(row, step.model, basis))
            run.reference_costs.append(results[table.reference].cost)
            run.reference_merits.append(table.merit(row, table.reference, basis))
            run.plans[plan.name] += 1
            observations.append(Observation(row, table.sketches[row], plan, summaries))
        workload.learn(1, observations)
        # The real learner sets the pace after every message. Doing so here would take most of the time.
        if start >= next_pace or 1 not in workload.paces:
            workload.repace(1, goal)
            next_pace = start + min(start, len(order) - start, 3200) // 25
    run.interval = workload.tracker(1).quality_estimate.quality()
    return run
