"""The commands that start a batch and follow it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

from shunter.cli import formatting
from shunter.cli.progress import ProgressLine
from shunter.cli.signals import announce_stopping
from shunter.cli.terminal import OK, PAUSED, SOME_FAILED, json_option, open_deployment, show, show_json, table, tell
from shunter.tasks.money import format_usd
from shunter.tasks.plans.approach import STRATEGIES
from shunter.tasks.result import Progress, Receipt, Submission
from shunter.tasks.text import counted

if TYPE_CHECKING:
    from shunter.intake.options import BatchOptions
    from shunter.services import Deployment

F = TypeVar("F", bound=Callable[..., Any])

_LISTED = 20
_AGENT_FLAGS = (
    click.option("--tools", metavar="A,B", help="Tools from the config's 'tools' that the model may use."),
    click.option("--max-steps", type=int, metavar="N", help="The most replies in one tool loop."),
    click.option("--workspace", metavar="NAME", help="A folder from the config's 'workspaces' that may be read."),
    click.option(
        "--strategy",
        type=click.Choice(STRATEGIES, case_sensitive=False),
        help="How to split the task. The default is auto with a workspace or documents, otherwise direct.",
    ),
)
_BATCH_FLAGS = (
    click.option("--template", metavar="TEXT", help="The prompt for each row, with {column} for its cells."),
    click.option("--system", metavar="TEXT", help="A system prompt for every row."),
    click.option("--schema", metavar="FILE", help="A JSON schema that every reply must fit."),
    click.option("--labels", metavar="A,B,C", help="The only replies that are allowed."),
    click.option("--multi-label", is_flag=True, help="Let a reply have any number of the labels."),
    click.option(
        "--regex", metavar="PATTERN", help="A pattern that every reply must match. Its first group is the answer."
    ),
    click.option("--check", metavar="NAME", help="A function from the config's 'checks' that every reply must pass."),
    click.option("--examples", metavar="FILE", help="Rows with 'expected' answers, shown to the model first."),
    click.option("--max-tokens", type=int, metavar="N", help="The longest reply."),
    click.option("--model", metavar="NAME", help="Send every row to this model or group."),
    click.option("--quality", type=float, metavar="Q", help="The quality to hold, relative to the reference."),
    click.option("--compare", metavar="A,B.C", help="The JSON fields that count for quality. By default, all do."),
    click.option("--measure", metavar="rows|fields", help="Count wholly right rows (the default), or right fields."),
    click.option("--rubric", metavar="TEXT", help="What the judge of free text is to look for."),
    click.option("--job", metavar="NAME", help="Batches of one job share what is learned, whatever their template."),
    click.option("--ask-labels", type=int, metavar="N", help="Hold real accuracy, by asking you for up to N labels."),
    click.option("--keep-duplicates", is_flag=True, help="Give identical rows a reply each, as samples."),
    click.option("--skip-invalid", is_flag=True, help="Leave out bad rows, and run the rest."),
    click.option("--encoding", metavar="NAME", help="The file's encoding, if the guess is wrong."),
    click.option("--scope", metavar="NAME", help="Reuse only replies from this scope. A new name reuses none."),
    click.option("--idempotency-key", metavar="KEY", help="Refuse a different batch that is submitted under this key."),
)
_RUN_FLAGS = (
    click.option("--budget", metavar="USD", help="The most that the batch may cost in total. It then pauses."),
    click.option(
        "--deadline", metavar="WHEN", help="10h, 07:30, or a date and time. Rows may wait that long for batch APIs."
    ),
    click.option("--priority", type=int, metavar="N", help="From -100 to 100. Higher goes first; the default is 0."),
    click.option("--webhook", metavar="URL", help="A URL to notify when the batch ends or pauses."),
    click.option("--keep-going", is_flag=True, help="Do not pause when the early replies are mostly bad."),
)
OUT_HELP = "The results: .jsonl, .csv or .parquet, or - for stdout."


def run_flags(command: F) -> F:
    return _with(_RUN_FLAGS, command)


def agent_flags(command: F) -> F:
    return _with(_AGENT_FLAGS, command)


def _batch_flags(command: F) -> F:
    return _with(_BATCH_FLAGS, agent_flags(run_flags(command)))


def _with(options: Sequence[Callable[[F], F]], command: F) -> F:
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@click.argument("file")
@click.option("-o", "--out", metavar="FILE", help=OUT_HELP)
@_batch_flags
@click.option("--dry-run", is_flag=True, help="Estimate the cost, and spend nothing.")
@click.option(
    "--sample", type=click.IntRange(1), metavar="N", help="Run a pilot on N random rows; the full run reuses it."
)
@json_option
def run(file: str, out: str | None, dry_run: bool, sample: int | None, as_json: bool, **options: Any) -> int:
    """Run a batch and write its results.

    It starts and stops its own workers. The same command again resumes, and pays only for rows that are
    new, changed or unfinished. FILE is JSONL, CSV or Parquet, or - for stdin.
    """
    if dry_run and sample:
        raise click.UsageError("Give --dry-run or --sample, not both.")
    if dry_run:
        return _estimate(file, cast("BatchOptions", options), as_json)
    if out is None and sample is None:
        raise click.UsageError("Name the file for the results with -o.")
    stored: list[Submission] = []

    def on_stored(submission: Submission) -> None:
        stored.append(submission)
        _announce(submission, sample)
        announce_stopping()

    deployment = open_deployment()
    with pausing_on_interrupt(deployment, stored, as_json and out != "-"):
        receipt = deployment.batches.run(
            file, out, cast("BatchOptions", options), on_stored, ProgressLine(sample), sample
        )
    if sample is None or receipt.why:
        return show_receipt(receipt, as_json, stdout_is_taken=out == "-")
    projection = deployment.batches.project(receipt.batch)
    if as_json and out != "-":
        show_json(dataclasses.asdict(receipt) | {"projection": dataclasses.asdict(projection)})
    else:
        (tell if out == "-" else show)(f"{formatting.receipt(receipt)}\n\n{formatting.projection(projection)}")
    if warning := formatting.too_few(projection):
        tell(f"Warning: {warning}")
    return SOME_FAILED if receipt.failed else OK


@click.command()
@click.argument("file")
@_batch_flags
@json_option
def submit(file: str, as_json: bool, **options: Any) -> int:
    """Enqueue a batch for workers that run elsewhere.

    It prints the batch's id. The same file again gives the same batch.
    """
    submission = open_deployment().batches.submit(file, cast("BatchOptions", options))
    _announce(submission)
    if as_json:
        show_json(dataclasses.asdict(submission))
    else:
        show(submission.batch)
    return OK


@click.command()
@click.argument("batch", required=False)
@json_option
def status(batch: str | None, as_json: bool) -> int:
    """Show how far a batch is, or the latest batches, and what blocks them."""
    deployment = open_deployment()
    found = [deployment.reports.progress(batch)] if batch else deployment.reports.latest(_LISTED)
    general = () if batch else deployment.reports.blockers()
    if as_json:
        rows = [dataclasses.asdict(progress) for progress in found]
        show_json(rows[0] if batch else {"batches": rows, "why": [dataclasses.asdict(why) for why in general]})
        return OK
    if found:
        heading = ("batch", "state", "rows", "succeeded", "failed", "running", "waiting", "cost", "file")
        show(table([heading, *map(_status_line, found)]))
    else:
        tell("There are no batches yet.")
    shared = {why.code for why in general}
    notes = [f"{progress.batch}: {why.message}" for progress in found for why in progress.why if why.code not in shared]
    if notes := [why.message for why in general] + notes:
        show("\n" + "\n".join(notes))
    return OK


@click.command()
@click.argument("batch")
@click.option("-o", "--out", required=True, metavar="FILE", help=OUT_HELP)
@click.option("--wait", is_flag=True, help="Wait until the batch has ended or is paused.")
@json_option
def results(batch: str, out: str, wait: bool, as_json: bool) -> int:
    """Write a batch's results.

    A row that has not finished has the error not_finished.
    """
    deployment = open_deployment()
    deployment.reports.check_destination(batch, out)
    if wait:
        deployment.reports.wait(batch, ProgressLine())
    # Read the receipt first, so that it cannot say "finished" when the file lacks the last results.
    receipt = deployment.reports.receipt(batch)
    deployment.reports.write(batch, out)
    return show_receipt(receipt, as_json, stdout_is_taken=out == "-")


@click.command()
@click.argument("batch")
@json_option
def report(batch: str, as_json: bool) -> int:
    """Print a batch's receipt."""
    return show_receipt(open_deployment().reports.receipt(batch), as_json)


@contextlib.contextmanager
def pausing_on_interrupt(deployment: "Deployment", stored: Sequence[Submission], as_json: bool) -> Iterator[None]:
    """Handle Ctrl-C during a run: say how far the batch is, if it was stored by then, and exit as paused."""
    if stored:
        announce_stopping()
    try:
        yield
    except KeyboardInterrupt:
        if stored:
            progress = deployment.reports.progress(stored[0].batch)
            done = f"{progress.done:,} of {progress.total:,} rows done"
            tell(f"{progress.batch} is paused with {done}. The same command resumes it.")
            if progress.provisional:
                answers = counted(progress.provisional, "provisional answer")
                tell(f"'shunter results {progress.batch} -o FILE' writes those, and {answers}.")
            if progress.at_providers:
                left = counted(progress.at_providers, "row")
                tell(
                    f"Providers go on with {left}, which they will bill. 'shunter cancel {progress.batch}' stops that."
                )
            if as_json:
                show_json(dataclasses.asdict(deployment.reports.receipt(progress.batch)))
        raise click.exceptions.Exit(PAUSED) from None


def _estimate(file: str, options: "BatchOptions", as_json: bool) -> int:
    estimate, warnings = open_deployment().batches.estimate(file, options)
    for warning in warnings:
        tell(f"Warning: {warning}")
    if as_json:
        show_json(dataclasses.asdict(estimate))
    else:
        show(formatting.estimate(estimate))
    return OK


def _announce(submission: Submission, sample: int | None = None) -> None:
    for warning in submission.warnings:
        tell(f"Warning: {warning}")
    tell(
        f"{submission.batch}: a pilot on {min(sample, submission.rows):,} of {submission.rows:,} rows."
        if sample
        else formatting.submission(submission)
    )


def show_receipt(receipt: Receipt, as_json: bool, *, stdout_is_taken: bool = False) -> int:
    """Print the receipt, and return the exit status that goes with it."""
    if stdout_is_taken:
        tell(formatting.receipt(receipt))
    elif as_json:
        show_json(dataclasses.asdict(receipt))
        for heading, text in formatting.troubles(receipt):
            tell(f"{heading}: {text}")
    else:
        show(formatting.receipt(receipt))
    if receipt.state == "paused":
        return PAUSED
    return OK if receipt.succeeded == receipt.total else SOME_FAILED


def _status_line(progress: Progress) -> tuple[str, ...]:
    counts = (progress.total, progress.succeeded, progress.failed, progress.running, progress.waiting)
    return (
        progress.batch,
        progress.state,
        *(f"{count:,}" for count in counts),
        format_usd(progress.cost_usd),
        progress.source,
    )


COMMANDS = (run, submit, status, results, report)
