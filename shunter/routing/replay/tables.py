"""Reading a table of recorded results and its prices."""

import json
from decimal import Decimal, InvalidOperation

from shunter.files import json_rows
from shunter.files.source import File, open_source, read_text
from shunter.routing.features import shortened
from shunter.routing.learning.evidence import Sketch
from shunter.routing.learning.words import terms_of
from shunter.routing.replay.run import Recorded, Table
from shunter.tasks.checks.answers import normalised
from shunter.tasks.errors import InputError
from shunter.tasks.model import Model, find_model
from shunter.tasks.money import Prices, Usage
from shunter.tasks.prompts.tokens import text_tokens
from shunter.tasks.text import Json, as_text

_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, InvalidOperation, RecursionError, OverflowError)


def read_table(table: File, prices: File, reference: str | None) -> tuple[Table, bool]:
    """Return the table, and whether it records answers. The reference defaults to the highest-scoring model."""
    models = _models(prices)
    sketches, results, answered = [], [], False
    with open_source(table) as source:
        for record in json_rows.records(source):
            if record.problem:
                raise InputError(f"{source.name}, {record.place}: {record.problem}.")
            row = record.fields
            try:
                tokens = int(row.get("input_tokens") or text_tokens(row["prompt"]))
                sketches.append(Sketch(terms_of(shortened(row["prompt"])), tokens))
                results.append(
                    {name: _recorded(model, tokens, row["outcomes"][name]) for name, model in models.items()}
                )
            except _MALFORMED as error:
                raise InputError(
                    f"{source.name}, {record.place}: a row needs 'prompt', and under 'outcomes' the 'score' and "
                    f"'output_tokens' of each model in {prices} (the problem is {error})."
                ) from None
            answered = answered or any("answer" in row["outcomes"][name] for name in models)
    if not results:
        raise InputError(f"{table} has no rows.")
    best = max(
        models, key=lambda name: (sum(row[name].score for row in results), sum(row[name].cost for row in results))
    )
    chosen = find_model(models, reference or best).name
    if not any(row[chosen].score for row in results):
        raise InputError(f"{table}: the reference, {chosen}, scores 0 on every row, so nothing can be relative to it.")
    return Table(models, chosen, sketches, results), answered


def _models(prices: File) -> dict[str, Model]:
    try:
        models = {}
        for name, listed in json.loads(read_text(prices)).items():
            rate, output_rate = (Decimal(str(listed[key])) for key in ("input_per_mtok", "output_per_mtok"))
            if not (rate.is_finite() and output_rate.is_finite() and min(rate, output_rate) >= 0):
                raise ValueError
            models[name] = Model(name, "openai", name, Prices(rate, output_rate, rate, rate, rate))
        if not models:
            raise ValueError
    except _MALFORMED:
        raise InputError(f"{prices} must be JSON that gives each model's input_per_mtok and output_per_mtok.") from None
    return models


def _recorded(model: Model, input_tokens: int, outcome: Json) -> Recorded:
    output_tokens, score = int(outcome["output_tokens"]), float(outcome["score"])
    if not 0 <= score <= 1 or min(input_tokens, output_tokens) < 0:
        raise ValueError("a score outside 0 to 1, or a negative count")
    # A missing answer agrees with no other.
    answer = normalised(as_text(outcome.get("answer"))) or f"\0{model.name}"
    return Recorded(answer, output_tokens, model.prices.cost(Usage(input_tokens, output_tokens)), score)
