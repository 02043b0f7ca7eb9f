"""Making one call. `settler.py` stores what came of it."""

from shunter import tracing
from shunter.config.loading import Config
from shunter.providers.base import Provider
from shunter.tasks.ids import task_id
from shunter.tasks.model import Model
from shunter.tasks.money import to_usd
from shunter.workers.model.attempts import attempt
from shunter.workers.model.calls import Call, Report
from shunter.workers.model.stream import Streamer


def make_call(config: Config, model: Model, provider: Provider, streamer: Streamer, call: Call) -> Report:
    check = call.request.check
    # Loaded inside the attempt, where a check that is missing fails the task and loses no reply.
    passes = (lambda text: config.check(check)(text)) if check else None
    emit = streamer.emitter(call) if call.streams else None
    report = Report(call, *attempt(provider, model, call.request, call.prompt, passes, emit))
    settlement = report.settlement
    tracing.record(
        "call",
        call.task.trace,
        settlement.latency_s or 0,
        str(settlement.failure.code) if settlement.failure else None,
        task=task_id(call.task.ref.task),
        model=model.name,
        ending=settlement.ending.value,
        input_tokens=report.usage.input,
        output_tokens=report.usage.output,
        cost_usd=to_usd(settlement.cost),
    )
    return report
