"""Receipts, decisions and stories, in words."""

import itertools
from collections.abc import Iterator
from datetime import datetime, timedelta

from shunter.cli.terminal import table
from shunter.tasks.money import format_usd
from shunter.tasks.plans.decision import Candidate, Decision
from shunter.tasks.result import (
    CostEstimate,
    Explanation,
    LedgerEntry,
    Node,
    Projection,
    Quality,
    Receipt,
    Submission,
    ToolUse,
    Tree,
)
from shunter.tasks.text import brief, counted, duration


def submission(made: Submission) -> str:
    left = made.rows - made.reused
    if not made.reused:
        return f"{made.batch}: {counted(left, 'row')} to run."
    kept = f"{made.reused:,} already done and not paid for again"
    return f"{made.batch}: {counted(made.rows, 'row')}, {kept}, {left:,} to run."


def receipt(paper: Receipt) -> str:
    counts = [f"{paper.succeeded:,} succeeded", f"{paper.failed:,} failed"]
    counts += [f"{n:,} {word}" for n, word in ((paper.cancelled, "cancelled"), (paper.expired, "expired")) if n]
    if unfinished := paper.unfinished:
        counts.append(f"{unfinished:,} not finished")
    if paper.skipped:
        counts.append(f"{counted(paper.skipped, 'bad row')} skipped")
    budget = "" if paper.budget_usd is None else f" of a budget of {format_usd(paper.budget_usd)}"
    alone = f"the reference alone would cost about {format_usd(paper.reference_cost_usd)}"
    cost = f"{format_usd(paper.cost_usd)}{budget}; {alone}"
    lines = [("Cost", cost)]
    if paper.discount_usd:
        verb = "saved" if paper.routing_saving_usd >= 0 else "added"
        routing = f"routing {verb} {format_usd(abs(paper.routing_saving_usd))}"
        lines.append(("", f"{routing}, and the batch APIs' discount saved {format_usd(paper.discount_usd)}"))
    if paper.unconfirmed_cost_usd:
        lines.append(
            (
                "",
                f"{format_usd(paper.unconfirmed_cost_usd)} of it is the worst case of calls whose end is unknown",
            )
        )
    if extras := [f"{name} {format_usd(usd)}" for name, usd in sorted(paper.spend_usd.items()) if name != "answer"]:
        lines.append(("", f"that includes {', '.join(extras)}"))
    lines += _quality(paper.quality)
    if paper.mean_score is not None:
        scored = f"{counted(paper.scored, 'row')} with an expected answer or feedback"
        lines.append(("Score", f"{paper.mean_score:.1%} on {scored}"))
    if paper.mean_score == 0 and paper.quality.estimate is None:
        lines.append(("", "a reply must be just the expected answer; see --labels, or routing.answer for JSON"))
    if len(paper.plans) > 1:
        lines.append(("Plans", "; ".join(f"{name} {rows:,}" for name, rows in list(paper.plans.items())[:5])))
    if paper.models:
        lines.append(("Models", ", ".join(f"{name} {rows:,}" for name, rows in paper.models.items())))
    if paper.cut_off:
        lines.append(("Cut off", f"{counted(paper.cut_off, 'row')} reached the token limit (see --max-tokens)"))
    lines += [("Failed", f"{counted(group.rows, 'row')}, {group.code}: {group.example}") for group in paper.failures]
    return f"{paper.batch}: {', '.join(counts)}\n{table(lines + troubles(paper), '  ')}"


def troubles(paper: Receipt) -> list[tuple[str, str]]:
    """What must be noticed even by someone who asked for JSON."""
    return [
        *(("Outage", f"{model} was down, so {counted(n, 'row')} did without it") for model, n in paper.outages.items()),
        *(
            ("Paused" if paper.state == "paused" and why.code != "at_provider" else "Waiting", why.message)
            for why in paper.why
        ),
    ]


def estimate(guess: CostEstimate) -> str:
    grounds = (
        "from earlier work of this kind" if guess.learned else "if routing saves nothing; --sample shows what it can"
    )
    lines = [
        ("CostEstimate", f"{format_usd(guess.cost_usd)} {grounds}"),
        (
            "Range",
            f"{format_usd(guess.cheapest_cost_usd)} all cheapest, {format_usd(guess.reference_cost_usd)} all best",
        ),
        (
            "Worst case",
            f"{format_usd(guess.worst_cost_usd)} if every row makes every call that it may, once, each to its limit",
        ),
    ]
    if guess.no_model_fits:
        lines.append(("No model", f"fits {counted(guess.no_model_fits, 'row')}"))
    return f"{counted(guess.rows, 'row')}, {guess.to_run:,} to run. Nothing was spent.\n{table(lines, '  ')}"


def projection(ahead: Projection) -> str:
    if not ahead.left:
        return "The pilot covered the whole batch."
    now = datetime.now().astimezone()
    lines = [
        (
            "as piloted" if level.quality is None else f"{level.quality:g}",
            format_usd(level.cost_usd),
            "-"
            if level.seconds is None
            else f"{duration(level.seconds)}, at {now + timedelta(seconds=level.seconds):%a %H:%M}",
        )
        for level in ahead.levels
    ]
    heading = (f"quality ({ahead.basis})", "cost of all", "done in")
    return f"To run the other {counted(ahead.left, 'row')}, leave out --sample:\n{table([heading, *lines], '  ')}"


def too_few(ahead: Projection) -> str | None:
    levels = [level.quality for level in ahead.levels if level.quality is not None]
    close = [
        f"{low:g} from {high:g}" for low, high in itertools.pairwise(levels) if high - low < (ahead.resolution or 0)
    ]
    if not close or not ahead.left:
        return None
    return (
        f"{counted(ahead.sampled, 'row')} measure quality to within about {ahead.resolution:.2f}, so they cannot tell "
        f"{' or '.join(close)}. The full run goes on measuring, and its cost may differ."
    )


def _quality(quality: Quality) -> list[tuple[str, str]]:
    if quality.estimate is None:
        return [("Quality", "unmeasured: the router had no choice, or nothing to measure by")]
    interval = f"95% interval {quality.low:.3f} to {quality.high:.3f}"
    against = " or ".join(quality.against)
    grounds = f"{counted(quality.rows, 'routed row')}, with {quality.compared:,} checked against {against}"
    verdict = {"missed": ": MISSED", "doubtful": ": it may have been missed"}.get(quality.verdict, "")
    meaning = {
        "labels": f"it is the score on expected answers, relative to that of {against}",
        "agreement": f"it is agreement with {against}, which is stricter than being right as often",
    }
    return [
        ("Quality", f"{quality.estimate:.3f} ({interval}), for a target of {quality.target:g}{verdict}"),
        ("", meaning[quality.basis]),
        ("", f"it rests on {grounds}"),
    ]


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
    if way := made.approach:
        lines.insert(1, ("Strategy", way.strategy))
        lines.append(("Workload", f"{way.type}, {way.complexity} complexity, {way.scope} scope, {way.quality} quality"))
    lines += [("Ruled out", f"{name} {why}") for name, why in made.ruled_out]
    heading = ("plan", "score", "quality", "cost", "latency", "success rate")
    if way and way.fans_out:
        return table(lines[1:])
    return f"{table(lines)}\n\n{table([heading, *map(_candidate, (made.chosen, *made.alternatives))], '  ')}"


def explanation(explained: Explanation) -> str:
    result = explained.result
    scored = "" if explained.score is None else f", scored {explained.score:g}"
    parent = f", a child of {explained.parent}" if explained.parent else ""
    parts = [
        f"{result.task}: {result.state}, {format_usd(result.cost_usd)}{scored}{parent}",
        *map(decision, explained.decisions),
    ]
    if explained.calls:
        parts.append(
            table(
                [("call", "for", "ending", "tokens in", "out", "cost", "time", "notes"), *map(_call, explained.calls)],
                "  ",
            )
        )
    if explained.tools:
        parts.append(table([("step", "tool", "arguments", "time", "result"), *map(_tool_use, explained.tools)], "  "))
    if explained.tree:
        parts.append(_tree(explained.tree))
    if result.error:
        parts.append(f"Error ({result.error.code}): {result.error.message}")
    if result.reply and result.reply.said:
        parts.append(f"Reply: {result.reply.said}")
    return "\n\n".join(parts)


def seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f} s"


def _candidate(option: Candidate) -> tuple[str, ...]:
    quality = "unmeasured" if option.quality is None else f"{option.quality:.2f} of {option.scored_replies:,} scored"
    cost, latency = format_usd(option.cost_usd), seconds(option.latency_s)
    return option.plan, f"{option.score:.2f}", quality, cost, latency, f"{option.success_rate:.0%}"


def _tool_use(use: ToolUse) -> tuple[str, ...]:
    result = "not run yet" if use.result is None else brief(use.result)
    return str(use.step), brief(use.tool), brief(use.arguments), seconds(use.seconds), result


def _tree(tree: Tree) -> str:
    def lines(node: Node, depth: int) -> Iterator[tuple[str, ...]]:
        yield (
            "  " * depth + node.task,
            node.role,
            node.state,
            node.model or "-",
            f"{node.tokens:,}",
            format_usd(node.cost_usd),
        )
        for child in node.children:
            yield from lines(child, depth + 1)

    difference = (
        f"{tree.tokens_saved:,} tokens saved" if tree.tokens_saved >= 0 else f"{-tree.tokens_saved:,} tokens more"
    )
    return (
        f"{table([('task', 'role', 'state', 'model', 'tokens', 'cost'), *lines(tree.root, 0)], '  ')}\n\n"
        f"One large call would take about {tree.one_call_tokens:,} tokens. These took {tree.root.tokens:,}, "
        f"and the largest {tree.largest_call_tokens:,}: {difference}."
    )


def _call(call: LedgerEntry) -> tuple[str, ...]:
    tokens = (f"{call.usage.input:,}", f"{call.usage.output:,}") if call.usage else ("-", "-")
    notes = "; ".join((*call.adjustments, *([call.error.message] if call.error else [])))
    return call.model, call.purpose, call.ending, *tokens, format_usd(call.cost_usd), seconds(call.latency_s), notes
