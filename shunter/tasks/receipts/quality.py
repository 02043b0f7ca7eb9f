"""What a receipt says of quality. It says that the target was met only with the grounds for that."""

from collections.abc import Iterator

from shunter.tasks.receipts.document import Headline, Line, Tone, percent, percent_at_least
from shunter.tasks.result import Quality, Receipt
from shunter.tasks.text import brief, counted

_FIELDS_SHOWN, _MODELS_SHOWN = 8, 3
_FEWEST_MISSES, _FARES_BADLY = 2, 0.25
_UNFINISHED: tuple[str, Tone] = "Not certified yet", "plain"


def headline(report: Receipt) -> Headline:
    quality = report.quality
    if not report.models:
        return Headline("Quality", "Not measured", "No row has an answer.")
    if only := only_reference(report):
        so_far = " so far" if report.unfinished else ""
        note = f"Every answer is from {only}, the model that quality is measured against."
        return Headline("Quality", f"Same as {only}{so_far}", note)
    if quality.estimate is None:
        if report.routing.fixed == report.answered:
            return Headline("Quality", "Not measured", "Each row could use only one model, so nothing was compared.")
        return Headline("Quality", "Not measured", "There was no audit or expected answer to measure it by.")
    target = f"The target is {percent(quality.target or 0)}."
    if quality.rows < report.answered:
        target += f" This covers {quality.rows:,} of the {report.answered:,} answers; the others were not measured."
    if quality.judges:
        target += " Free text was judged, so this rests on a model's opinion."
    if quality.certified:
        proved = _claim(quality, f"at least {percent_at_least(quality.low or 0)}")
        return Headline("Quality", "Target met, certified", f"With 95% confidence, {proved}. {target}", "good")
    answer, tone = _UNFINISHED if report.unfinished else verdict(quality)
    return Headline("Quality", answer, f"{grounds(quality, 'checked row')} {target}", tone)


def grounds(quality: Quality, checked: str) -> str:
    """Return a sentence with the estimate, its interval, and the number of `checked` things that it rests on."""
    found = _claim(quality, f"about {percent(quality.estimate or 0)}")
    return f"Going by {counted(quality.compared, checked)}, {found} ({_interval(quality)})."


def measure(quality: Quality) -> Line:
    if quality.basis == "labels":
        return "Measure", f"the score on expected answers, relative to that of {' or '.join(quality.against)}"
    return "Measure", "agreement: a different answer counts as a miss, even if it is right"


def only_reference(report: Receipt) -> str | None:
    """Return the reference's name if every answer is its own."""
    return next((name for name in report.routing.references if report.models.keys() == {name}), None)


def warnings(quality: Quality) -> Iterator[Line]:
    """Yield what the overall figure hides: labels that fare badly, and repairs that the reference did not make."""
    for label, agreed, rows in _audited_labels(quality)[:_MODELS_SHOWN]:
        if rows - agreed >= min(rows, _FEWEST_MISSES) and agreed / rows < (quality.target or 0) - _FARES_BADLY:
            yield "Warning", f"{brief(label, 60)} fares badly: only {agreed} of its {rows} audited rows got it"
    if quality.unrepaired and not quality.certified:
        against, rows_left = " or ".join(quality.against), counted(quality.unrepaired, "row")
        yield "Warning", f"{against} gave no answer for {rows_left}; the same command asks it again"


def details(report: Receipt) -> Iterator[Line]:
    quality = report.quality
    if quality.estimate is not None and not only_reference(report):
        checked = f"{quality.compared:,} of {counted(quality.rows, 'routed row')}"
        best_guess = f"; the best estimate of quality is {percent(quality.estimate)}" if quality.certified else ""
        yield "Checked", f"{checked}, against {' or '.join(quality.against)}{best_guess}"
        if report.routing.reused and not quality.certified:
            yield "", "reused rows count at their earlier quality, and a certificate is only for a whole batch"
    yield from method(report)


def method(report: Receipt) -> Iterator[Line]:
    """Yield how replies were compared, and the findings by field, by label and against expected answers."""
    quality = report.quality
    if quality.compared:
        yield measure(quality)
        if quality.measure == "fields":
            yield "", "a row scores the share of its fields that are right"
        if quality.judges:
            yield "", f"free text was judged by {' and '.join(quality.judges)}, so this rests on a model's opinion"
    yield from _fields(report)
    yield from _labels(quality)
    if report.mean_score is not None:
        scored = f"{counted(report.scored, 'row')} with an expected answer or feedback"
        yield "Score", f"{percent(report.mean_score)} on {scored}"
    if report.mean_score == 0 and quality.estimate is None:
        yield "", "a reply must be just the expected answer; see --labels, --regex or --compare"


def verdict(quality: Quality) -> tuple[str, Tone]:
    """Judge a quality that was measured but is not certified."""
    if quality.verdict == "missed":
        return "Target missed", "bad"
    if quality.verdict == "doubtful":
        return "Target may have been missed", "warning"
    if (quality.low or 0) < (quality.target or 0):
        return "Not certified", "warning"
    return "Target probably met, not certified", "plain"


def _claim(quality: Quality, share: str) -> str:
    against = " or ".join(quality.against)
    if quality.basis == "labels":
        return f"the answers are {share} as accurate as those of {against}"
    return f"{share} of the {'fields' if quality.measure == 'fields' else 'answers'} agree with {against}"


def _interval(quality: Quality) -> str:
    return f"95% interval {percent_at_least(quality.low or 0)} to {percent(quality.high or 0)}"


def _fields(report: Receipt) -> Iterator[Line]:
    """Yield each field's agreement, for the cheap models that answered most."""
    models = sorted(report.quality.fields, key=lambda name: -report.models.get(name, 0))
    for place, model in enumerate(models[:_MODELS_SHOWN]):
        if shares := [f"{brief(path)} {share:.0%}" for path, share in report.quality.fields[model].items()]:
            yield "" if place else "Fields", f"{model} agrees on {_first_few(shares)}"


def _labels(quality: Quality) -> Iterator[Line]:
    """Yield each label's agreement, and a note on any cheap model that expected answers show to be the better one."""
    if shown := [f"{brief(label, 60)} {agreed} of {rows}" for label, agreed, rows in _audited_labels(quality)]:
        yield "Labels", f"audited rows that agree: {_first_few(shown)}"
    if unseen := [label for label, (_, rows) in quality.labels.items() if not rows]:
        lost = f"no audited row has {brief(', '.join(unseen), 100)}, so such rows may be getting lost"
        yield "" if shown else "Labels", lost
    for model, (wins, losses) in quality.head_to_head.items():
        if wins - losses > 2 * (wins + losses) ** 0.5:
            yield "Note", f"{model} beats the reference on your labels: {wins} rows to {losses} where they differ"


def _audited_labels(quality: Quality) -> list[tuple[str, int, int]]:
    """Return each label with its audited rows that agree, and all of them. The worst comes first."""
    audited = [(label, agreed, rows) for label, (agreed, rows) in quality.labels.items() if rows]
    return sorted(audited, key=lambda counts: counts[1] / counts[2])


def _first_few(items: list[str]) -> str:
    more = f", and {len(items) - _FIELDS_SHOWN:,} more" if len(items) > _FIELDS_SHOWN else ""
    return ", ".join(items[:_FIELDS_SHOWN]) + more
