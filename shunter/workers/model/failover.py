"""Moving the tasks that wait for a model which is down."""

import sqlalchemy as sa

from shunter.config.loading import Config
from shunter.routing.outages import may_leave
from shunter.storage import lifecycle, pools, queues
from shunter.storage.queues import Task
from shunter.tasks.plan import Plan
from shunter.tasks.states import model_queue
from shunter.tasks.visits import tries_of
from shunter.workers.model.breaker import Breaker, down
from shunter.workers.model.complete import go_on, pass_over

_AT_ONCE = 500


def evacuate(connection: sa.Connection, config: Config, model: str, breaker: Breaker, now: float) -> int:
    """Returns how many moved. The others stay as probes, as all do while a probe is due."""
    if not breaker.confirmed or now >= breaker.probe_at or model not in config.models:
        return 0
    tasks = queues.next_up(connection, model_queue(model), _AT_ONCE, free_to_move=True)
    gone = down(pools.by_model(connection)) if tasks else {}
    moved = 0
    for task in tasks:
        assert task.plan
        options = [name for name in task.options if name in config.models and name not in (model, *gone)]
        waited = breaker.waited_out(now, task.batch_size, task.deadline, config.outage_wait_s)
        if may_leave(model, options, config.policy.top([*options, model]), (), waited=waited):
            moved += _move(connection, config, task, task.plan, model, options)
    return moved


def _move(connection: sa.Connection, config: Config, task: Task, plan: Plan, model: str, options: list[str]) -> bool:
    """No reply that was paid for is asked for again."""
    if not any(each.verdict for each in task.visits.values()):
        return lifecycle.divert(connection, task.ref, model)
    tries = tries_of(task.visits)
    step = plan.next(tries)
    if step.action == "judge" or model != plan.top or plan.audits(tries):
        lifecycle.replan(connection, task.ref, model, plan, f"{model} is down, so the plan goes on without it.")
        return pass_over(connection, config, task, step)
    usable = [name for name in options if name not in tries or tries[name].answer is not None]
    if not usable:
        return False
    substitute = Plan(config.policy.top(usable))
    reason = f"{model} is down, and {substitute.top} is the best model left."
    lifecycle.replan(connection, task.ref, model, substitute, reason)
    return go_on(connection, config, task, substitute, dict(task.visits), may_move=True)
