"""Receipts, estimates, decisions and explanations as text for the terminal."""

import itertools
import math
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

_STARTS_FROM = {
    True: "\nThe router starts from what earlier work taught it, and checks that again.",
    False: "\nNo earlier work matches, so the router starts from nothing. --job NAME keeps its learning across edits.",
    None: "",
}
_FIELDS_SHOWN, _MODELS_SHOWN = 8, 3
_FEWEST_MISSES, _FARES_BADLY = 2, 0.25


def submission(stored: Submission) -> str:
    left = stored.rows - stored.reused
    kept = f"{counted(stored.rows, 'row')}, {stored.reused:,} already done and not paid for again, {left:,}"
    start = _STARTS_FROM[stored.learned] if left else ""
    return f"{stored.batch}: {kept if stored.reused else counted(left, 'row')} to run.{start}"


def receipt(report: Receipt) -> str:
    counts = [f"{report.succeeded:,} succeeded", f"{report.failed:,} failed"]
    counts += [f"{n:,} {word}" for n, word in ((report.cancelled, "cancelled"), (report.expired, "expired")) if n]
    if report.provisional:
        counts.append(f"{report.provisional:,} provisional")
    if unfinished := report.unfinished - report.provisional:
        counts.append(f"{unfinished:,} not finished")
    if report.skipped:
        counts.append(f"{counted(report.skipped, 'bad row')} skipped")
    budget = "" if report.budget_usd is None else f" of a budget of {format_usd(report.budget_usd)}"
    alone = f"the reference alone would cost about {format_usd(report.reference_cost_usd)}"
    cost = f"{format_usd(report.cost_usd)}{budget}; {alone}"
    lines = [("Cost", cost)]
    if report.discount_usd:
        verb = "saved" if report.routing_saving_usd >= 0 else "added"
        routing = f"routing {verb} {format_usd(abs(report.routing_saving_usd))}"
        lines.append(("", f"{routing}, and the batch APIs' discount saved {format_usd(report.discount_usd)}"))
    if report.unconfirmed_cost_usd:
        unconfirmed = format_usd(report.unconfirmed_cost_usd)
        lines.append(("", f"{unconfirmed} of it is the worst case of calls whose end is unknown"))
    if extras := [f"{name} {format_usd(usd)}" for name, usd in sorted(report.spend_usd.items()) if name != "answer"]:
        lines.append(("", f"that includes {', '.join(extras)}"))
    lines += _quality(report.quality, is_over=report.state == "finished") + _fields(report) + _labels(report.quality)
    if report.mean_score is not None:
        scored = f"{counted(report.scored, 'row')} with an expected answer or feedback"
        lines.append(("Score", f"{report.mean_score:.1%} on {scored}"))
    if report.mean_score == 0 and report.quality.estimate is None:
        lines.append(("", "a reply must be just the expected answer; see --labels, --regex or --compare"))
    if len(report.plans) > 1:
        lines.append(("Plans", "; ".join(f"{name} {rows:,}" for name, rows in list(report.plans.items())[:5])))
    if report.models:
        lines.append(("Models", ", ".join(f"{name} {rows:,}" for name, rows in report.models.items())))
    if report.cut_off:
        lines.append(("Cut off", f"{counted(report.cut_off, 'row')} reached the token limit (see --max-tokens)"))
    lines += [("Failed", f"{counted(group.rows, 'row')}, {group.code}: {group.example}") for group in report.failures]
    return f"{report.batch}: {', '.join(counts)}\n{table(lines + troubles(report), '  ')}"


def troubles(report: Receipt) -> list[tuple[str, str]]:
    """Return a receipt's warnings, outages and blockers. They are shown on stderr even with --json."""
    truncated = (
        f"the server read only part of the prompt of {counted(report.truncated, 'row')}. Its context window is too "
        "small: raise it (OLLAMA_CONTEXT_LENGTH for Ollama), and run again with a new --scope"
    )
    return [
        *([("Warning", truncated)] if report.truncated else []),
        *(
            ("Outage", f"{model} was down, so {counted(n, 'row')} did without it")
            for model, n in report.outages.items()
        ),
        *(
            ("Paused" if report.state == "paused" and why.code != "at_provider" else "Waiting", why.message)
            for why in report.why
        ),
    ]


def estimate(cost: CostEstimate) -> str:
    grounds = "from earlier runs of this workload" if cost.learned else "if routing saves nothing; try --sample"
    narrow = "" if cost.learned else "; --sample or --max-tokens narrows it"
    cheapest, best, worst = map(format_usd, (cost.cheapest_cost_usd, cost.reference_cost_usd, cost.worst_cost_usd))
    lines = [
        ("Estimate", f"{format_usd(cost.cost_usd)} {grounds}"),
        ("Range", f"{format_usd(cost.low_cost_usd)} to {format_usd(cost.high_cost_usd)}{narrow}"),
        ("One model", f"{cheapest} on the cheapest, {best} on the reference"),
        ("Worst case", f"{worst} if every row asks every model, and every reply reaches its token limit"),
    ]
    if cost.no_model_fits:
        lines.append(("No model", f"fits {counted(cost.no_model_fits, 'row')}"))
    return f"{counted(cost.rows, 'row')}, {cost.to_run:,} to run. Nothing was spent.\n{table(lines, '  ')}"


def projection(projected: Projection) -> str:
    if not projected.left:
        return "The pilot covered the whole batch."
    now = datetime.now().astimezone()
    lines = []
    for level in projected.levels:
        target = "as piloted" if level.quality is None else f"{level.quality:g}"
        done_in = "-"
        if level.seconds is not None:
            done_in = f"{duration(level.seconds)}, at {now + timedelta(seconds=level.seconds):%a %H:%M}"
        lines.append((target, format_usd(level.cost_usd), done_in))
    heading = (f"quality ({projected.basis})", "total cost", "done in")
    return f"To run the other {counted(projected.left, 'row')}, leave out --sample:\n{table([heading, *lines], '  ')}"


def too_few(projected: Projection) -> str | None:
    """Return a warning if the pilot was too small to tell neighbouring quality targets apart."""
    levels = [level.quality for level in projected.levels if level.quality is not None]
    close = [
        f"{low:g} from {high:g}" for low, high in itertools.pairwise(levels) if high - low < (projected.resolution or 0)
    ]
    if not close or not projected.left:
        return None
    return (
        f"{counted(projected.sampled, 'row')} measure quality to within about {projected.resolution:.2f}, "
        f"so they cannot tell {' or '.join(close)}. The full run goes on measuring, and its cost may differ."
    )


def _quality(quality: Quality, *, is_over: bool) -> list[tuple[str, str]]:
    if quality.estimate is None:
        return [("Quality", "unmeasured: the router had no choice, or nothing to measure by")]
    interval = f"95% interval {quality.low:.3f} to {quality.high:.3f}"
    against, judges = " or ".join(quality.against), " and ".join(quality.judges)
    grounds = f"{counted(quality.rows, 'routed row')}, with {quality.compared:,} checked against {against}"
    misses = {"missed": ": MISSED", "doubtful": ": it may have been missed"} if is_over else {}
    verdict = misses.get(quality.verdict, ": not certified")
    unrepaired = f"{against} gave no answer for {counted(quality.unrepaired, 'row')}; the same command asks it again"
    if quality.certified:
        interval, verdict = (
            f"at least {math.floor(1000 * (quality.low or 0) + 1e-6) / 1000:.3f}, with 95% confidence",
            ": certified",
        )
    meaning = {
        "labels": f"it is the score on expected answers, relative to that of {against}",
        "agreement": f"it is agreement with {against}: a different answer counts as a miss, even if it is right",
    }
    return [
        ("Quality", f"{quality.estimate:.3f} ({interval}), for a target of {quality.target:g}{verdict}"),
        ("", meaning[quality.basis]),
        ("", f"it rests on {grounds}"),
        *([("", unrepaired)] if quality.unrepaired and not quality.certified else []),
        *([("", "a row scores the share of its fields that are right")] if quality.measure == "fields" else []),
        *([("", f"free text was judged by {judges}, so this rests on a model's opinion")] if judges else []),
    ]


def _fields(report: Receipt) -> list[tuple[str, str]]:
    """Return the lines on each field's agreement, for the cheap models that answered most."""
    lines: list[tuple[str, str]] = []
    for model in sorted(report.quality.fields, key=lambda name: -report.models.get(name, 0))[:_MODELS_SHOWN]:
        shares = [f"{brief(path)} {share:.0%}" for path, share in report.quality.fields[model].items()]
        more = f", and {len(shares) - _FIELDS_SHOWN:,} more" if len(shares) > _FIELDS_SHOWN else ""
        lines.append(("" if lines else "Fields", f"{model} agrees on {', '.join(shares[:_FIELDS_SHOWN])}{more}"))
    return lines


def _labels(quality: Quality) -> list[tuple[str, str]]:
    """Return the lines on each label's agreement, and on a cheap model that the labels show to be the better one."""
    audited = {label: counts for label, counts in quality.labels.items() if counts[1]}
    ranked = sorted(audited.items(), key=lambda item: item[1][0] / item[1][1])
    shown = [f"{brief(label, 60)} {agreed} of {rows}" for label, (agreed, rows) in ranked[:_FIELDS_SHOWN]]
    more = f", and {len(ranked) - _FIELDS_SHOWN:,} more" if len(ranked) > _FIELDS_SHOWN else ""
    lines = [("Labels", f"audited rows that agree: {', '.join(shown)}{more}")] if shown else []
    if unseen := [label for label in quality.labels if label not in audited]:
        lines.append(("", f"no audited row has {brief(', '.join(unseen), 100)}, so such rows may be getting lost"))
    for label, (agreed, rows) in ranked[:_MODELS_SHOWN]:
        if rows - agreed >= min(rows, _FEWEST_MISSES) and agreed / rows < (quality.target or 0) - _FARES_BADLY:
            lines.append(
                ("Warning", f"{brief(label, 60)} fares badly: only {agreed} of its {rows} audited rows got it")
            )
    for model, (wins, losses) in quality.head_to_head.items():
        if wins - losses > 2 * (wins + losses) ** 0.5:
            lines.append(
                ("Note", f"{model} beats the reference on your labels: {wins} rows to {losses} where they differ")
            )
    return lines


def decision(routed: Decision) -> str:
    features = routed.features
    traits = [features.category, counted(features.tokens, "token"), *features.languages, *features.scripts]
    traits += [name for name, present in (("code", features.code), ("maths", features.maths)) if present]
    traits += [
        counted(n, noun) for n, noun in ((features.images, "image"), (features.failures, "earlier failure")) if n
    ]
    traits += [counted(features.turns, "turn"), f"depth {features.depth:g}", f"ambiguity {features.ambiguity:g}"]
    lines = [
        ("Model", routed.model),
        ("Reason", routed.reason),
        ("Confidence", f"{routed.confidence:.2f}"),
        ("Task", ", ".join(traits)),
    ]
    if approach := routed.approach:
        lines.insert(1, ("Strategy", approach.strategy))
        lines.append(
            (
                "Work",
                f"{approach.type}, {approach.complexity} complexity, {approach.scope} scope, "
                f"{approach.quality} quality",
            )
        )
    lines += [("Ruled out", f"{name} {why}") for name, why in routed.ruled_out]
    heading = ("plan", "score", "quality", "cost", "latency", "success rate")
    if approach and approach.fans_out:
        return table(lines[1:])
    return f"{table(lines)}\n\n{table([heading, *map(_candidate, (routed.chosen, *routed.alternatives))], '  ')}"


def explanation(explained: Explanation) -> str:
    result = explained.result
    scored = "" if explained.score is None else f", scored {explained.score:g}"
    parent = f", a child of {explained.parent}" if explained.parent else ""
    parts = [
        f"{result.task}: {result.state}, {format_usd(result.cost_usd)}{scored}{parent}",
        *map(decision, explained.decisions),
    ]
    if explained.calls:
        heading = ("call", "for", "ending", "tokens in", "out", "cost", "time", "notes")
        parts.append(table([heading, *map(_call, explained.calls)], "  "))
    if explained.tools:
        parts.append(table([("step", "tool", "arguments", "time", "result"), *map(_tool_use, explained.tools)], "  "))
    if explained.tree:
        parts.append(_tree(explained.tree))
    if result.error:
        parts.append(f"Error ({result.error.code}): {result.error.message}")
    if result.reply and result.reply.warning:
        parts.append(f"Warning: {result.reply.warning}")
    if result.thinking:
        parts.append(f"Thinking: {result.thinking}")
    if result.reply and result.reply.as_text:
        parts.append(f"Reply: {result.reply.as_text}")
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
        name = "  " * depth + node.task
        yield name, node.role, node.state, node.model or "-", f"{node.tokens:,}", format_usd(node.cost_usd)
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
