"""What a batch will cost: before anything is spent, and after a pilot."""

import math
from collections.abc import Iterable

from shunter.config.loading import Config
from shunter.routing.constraints import NoModelFitsError
from shunter.routing.decide import goal_of, work_key
from shunter.routing.evidence import Arm
from shunter.routing.shortlist import Shortlist, shortlist
from shunter.routing.situation import Situation
from shunter.storage import learning, reports
from shunter.storage.database import Database
from shunter.tasks.files.intake import CheckedFile, CheckedRow
from shunter.tasks.ids import batch_id
from shunter.tasks.money import Nanos, to_usd
from shunter.tasks.prompt import fit
from shunter.tasks.request import Request
from shunter.tasks.result import Estimate, Level, Projection
from shunter.tasks.visits import JUDGE_SEES, judging
from shunter.workers.classifier import question, wants_classifying
from shunter.workers.snapshots import LatestSnapshot, LatestWorks

_LEVELS = (0.8, 0.9, 0.95, 0.98, 0.99)


def estimate(
    config: Config, database: Database, file: CheckedFile, rows: Iterable[CheckedRow], quality: float | None
) -> Estimate:
    """`rows` are those that would be paid for."""
    policy = config.policy
    with database.read() as connection:
        snapshot = LatestSnapshot().refresh(connection)
    count = labelled = unfit = free_to_route = on_top = on_cheapest = worst = 0
    for row in rows:
        request = Request.from_json(row.request)
        count, labelled = count + 1, labelled + (row.expected is not None)
        try:
            task = shortlist(policy, Situation(request), snapshot)
        except NoModelFitsError:
            unfit += 1
            continue
        on_top += task.fitting[task.top].cost
        free_to_route += task.fitting[task.top].cost * (len(task.fitting) > 1 and task.top == policy.reference)
        on_cheapest += min(option.cost for option in task.fitting.values())
        worst += _worst_cost(config, task)

    basis = policy.basis(count, labelled)
    with database.read() as connection:
        work = LatestWorks().get(connection, work_key(file.kind, basis, policy.reference))
    share = None
    if work and count and basis != "unmeasured" and not policy.weights:
        work.use(policy.models)
        share = work.outlook(-1, goal_of(policy, work, quality, -1, (count, labelled))).cost / work.top_cost
    expected = on_top - free_to_route * (1 - (1 if share is None else share))
    figures = map(to_usd, (round(expected), on_cheapest, on_top, worst))
    return Estimate(file.total, count, unfit, share is not None, *figures)


def _worst_cost(config: Config, task: Shortlist) -> Nanos:
    """Every model is asked, the judge sees every reply at its longest, and the classifying model is needed."""
    request, judge = task.situation.request, config.policy.judge
    calls = [(request, option.model) for option in task.fitting.values()]
    if judge and not request.labels:
        longest = "." * min(JUDGE_SEES, 4 * (request.max_tokens or JUDGE_SEES))
        model = task.fitting[judge if judge in task.fitting else task.top].model
        calls += [(judging(request, longest, longest), model)] * (len(task.fitting) - 1)
    if config.classifier and wants_classifying(task, config.classifier):
        calls.append((question(request.messages), config.classifier))
    cost = sum(fit(asked, (), model, 0).worst_cost(model) for asked, model in calls)
    return min(cost, request.constraints.max_cost or cost)


def project(config: Config, database: Database, batch: int) -> Projection:
    """The cost and time of the rest of a batch at several targets, from what its pilot measured."""
    policy = config.policy
    with database.read() as connection:
        size = learning.batch_sizes(connection, [batch])[batch]
        basis = policy.basis(size.made, size.labelled)
        work = LatestWorks().get(connection, work_key(reports.kind(connection, batch), basis, policy.reference))
        snapshot, now = LatestSnapshot().refresh(connection), reports.progress(connection, batch)
    left = max(0, size.made - size.learned)
    if not work or basis == "unmeasured":
        # With nothing to choose, the rest costs what the pilot did.
        return Projection(
            batch_id(batch),
            size.learned,
            left,
            "unmeasured",
            (Level(None, now.cost_usd * (1 + left / max(1, size.learned)), None),),
            None,
        )

    work.use(policy.models)
    models = [policy.models.get(name) for name in work.evidence.models]
    seconds_a_call = [(snapshot.profile(m.name).median_latency_s or 0) / m.concurrency if m else 0 for m in models]
    levels = []
    for quality in sorted({*_LEVELS, policy.target(size.quality, basis)}):
        outlook = work.outlook(batch, goal_of(policy, work, quality, batch, (size.made, size.labelled)))
        # The planner counts estimated input tokens; the pilot shows what the bill makes of them.
        cost = now.cost_usd + to_usd(round(left * outlook.cost * work.billing))
        levels.append(Level(quality, cost, left * float((outlook.calls * seconds_a_call).max())))
    losses = work.evidence.losses
    singles = [work.evidence.heads[Arm((name,), "check"), "passed"] for name in work.evidence.models[1:]]
    errors = [math.sqrt((losses.yy[h] + 1) / (losses.counts[h] + 2) ** 2) for h in singles if losses.counts[h] >= 1]
    return Projection(batch_id(batch), size.learned, left, basis, tuple(levels), 1.96 * min(errors, default=0.5))
