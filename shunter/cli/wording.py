"""Receipts, decisions and stories, in words."""

from shunter.cli.terminal import table
from shunter.tasks.decision import Candidate, Decision
from shunter.tasks.money import format_usd
from shunter.tasks.result import Call, Receipt, Story, Submission
from shunter.tasks.text import counted


def submission(made: Submission) -> str:
    left = made.rows - made.reused
    if not made.reused:
        return f"{made.batch}: {counted(left, 'row')} to run."
    kept = f"{made.reused:,} already done and not paid for again"
    return f"{made.batch}: {counted(made.rows, 'row')}, {kept}, {left:,} to run."


def receipt(paper: Receipt) -> str:
    counts = [f"{paper.succeeded:,} succeeded", f"{paper.failed:,} failed"]
    if unfinished := paper.total - paper.succeeded - paper.failed:
        counts.append(f"{unfinished:,} not finished")
    if paper.skipped:
        counts.append(f"{counted(paper.skipped, 'bad row')} skipped")
    cost = f"{format_usd(paper.cost_usd)}; the reference alone would cost about {format_usd(paper.reference_cost_usd)}"
    lines = [("Cost", cost)]
    if paper.unconfirmed_cost_usd:
        lines.append(
            (
                "",
                f"{format_usd(paper.unconfirmed_cost_usd)} of it is the worst case of calls whose end is unknown",
            )
        )
    if paper.mean_score is None:
        lines.append(("Quality", "unmeasured: no row has an expected answer or feedback"))
    else:
        lines.append(
            (
                "Score",
                f"{paper.mean_score:.1%} right on {counted(paper.scored, 'row')} with an expected answer or feedback",
            )
        )
    if paper.models:
        lines.append(("Models", ", ".join(f"{name} {rows:,}" for name, rows in paper.models.items())))
    if paper.cut_off:
        lines.append(("Cut off", f"{counted(paper.cut_off, 'row')} reached the token limit (see --max-tokens)"))
    lines += [("Failed", f"{counted(group.rows, 'row')}, {group.code}: {group.example}") for group in paper.failures]
    return f"{paper.batch}: {', '.join(counts)}\n{table(lines, '  ')}"


def decision(made: Decision) -> str:
    seen = made.features
    traits = [seen.category, counted(seen.tokens, "token"), *seen.languages, *seen.scripts]
    traits += [name for name, present in (("code", seen.code), ("maths", seen.maths)) if present]
    traits += [counted(n, noun) for n, noun in ((seen.images, "image"), (seen.failures, "earlier failure")) if n]
    traits += [counted(seen.turns, "turn"), f"depth {seen.depth:g}", f"ambiguity {seen.ambiguity:g}"]
    lines = [
        ("Model", made.model),
        ("Reason", made.reason),
        ("Confidence", f"{made.confidence:.2f}"),
        ("Task", ", ".join(traits)),
    ]
    lines += [("Ruled out", f"{name} {why}") for name, why in made.ruled_out]
    heading = ("model", "score", "quality", "cost", "latency", "success rate")
    return f"{table(lines)}\n\n{table([heading, *map(_candidate, (made.chosen, *made.alternatives))], '  ')}"


def story(told: Story) -> str:
    result = told.result
    scored = "" if told.score is None else f", scored {told.score:g}"
    parts = [
        f"{result.task}: {result.state}, {format_usd(result.cost_usd)}{scored}",
        *map(decision, told.decisions),
    ]
    if told.calls:
        parts.append(
            table(
                [("call", "ending", "tokens in", "out", "cost", "time", "notes"), *map(_call, told.calls)],
                "  ",
            )
        )
    if result.error:
        parts.append(f"Error ({result.error.code}): {result.error.message}")
    if result.reply and result.reply.text:
        parts.append(f"Reply: {result.reply.text}")
    return "\n\n".join(parts)


def seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f} s"


def _candidate(option: Candidate) -> tuple[str, ...]:
    quality = "unmeasured" if option.quality is None else f"{option.quality:.2f} of {option.scored_replies:,} scored"
    cost, latency = format_usd(option.cost_usd), seconds(option.latency_s)
    return option.model, f"{option.score:.2f}", quality, cost, latency, f"{option.success_rate:.0%}"


def _call(call: Call) -> tuple[str, ...]:
    tokens = (f"{call.usage.input:,}", f"{call.usage.output:,}") if call.usage else ("-", "-")
    notes = "; ".join((*call.adjustments, *([call.error.message] if call.error else [])))
    return call.model, call.ending, *tokens, format_usd(call.cost_usd), seconds(call.latency_s), notes
