"""The commands that run workers until they are stopped."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import click

from shunter.cli.signals import announce_stopping, stop_with_parent
from shunter.cli.terminal import OK, SOME_FAILED, deployment, tell
from shunter.tasks.errors import ConfigError, UnavailableError
from shunter.tasks.model import find_model

_health_option = click.option(
    "--health-file", type=Path, metavar="FILE", help="Keep touching this file while all is running."
)


@click.command()
@click.argument("role", type=click.Choice(["router", "learner", "model"]))
@click.argument("name", required=False)
@click.option(
    "--concurrency",
    type=click.IntRange(1, 5000),
    metavar="N",
    help="A model's calls at once, in this process.",
)
@_health_option
@click.option("--supervised", is_flag=True, hidden=True)
def worker(role: str, name: str | None, concurrency: int | None, health_file: Path | None, supervised: bool) -> int:
    """Run one role on Redis: router, learner, or model NAME.

    Any number of each may run, on any number of machines.
    """
    if (role == "model") != (name is not None) or (concurrency and not name):
        raise click.UsageError("Give 'router', 'learner', or 'model NAME' with an optional --concurrency.")
    if supervised:
        stop_with_parent()
    from shunter.workers.broker import check_broker
    from shunter.workers.runtime.crew import Crew
    from shunter.workers.runtime.supervisor import PATIENCE_S

    here = deployment("info")
    if not here.settings.broker_url:
        raise ConfigError("One role alone needs Redis: set SHUNTER_BROKER_URL, or run all roles with 'shunter up'.")
    check_broker(here.settings.broker_url)
    crew = Crew(here.settings, here.config, here.database)
    if name:
        crew.add_model(find_model(here.config.models, name), concurrency)
    elif role == "router":
        crew.add_router()
    else:
        crew.add_learner()
    try:
        crew.start()
        _until_stopped(crew.check, health_file)
    except UnavailableError as error:
        # Not the status of a bad config, on which a supervisor gives up.
        tell(f"Error: {error}")
        return SOME_FAILED
    finally:
        crew.stop(PATIENCE_S)
    return OK


@click.command()
@_health_option
def up(health_file: Path | None) -> int:
    """Run the router, the learner and every model's worker.

    They are processes when SHUNTER_BROKER_URL is set, and otherwise threads of this one.
    """
    from shunter.workers.runtime.supervisor import all_workers

    here = deployment("info")
    for warning in here.config.warnings:
        tell(f"Warning: {warning}")
    with all_workers(here.settings, here.config, here.database, here.config.models) as workers:
        announce_stopping()
        _until_stopped(workers.keep_running, health_file)
    return OK


def _until_stopped(check: Callable[[], None], health_file: Path | None) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            check()
            try:
                if health_file:
                    health_file.touch()
            except OSError as error:
                raise ConfigError(f"Cannot touch {health_file}: {error.strerror}.") from None
            time.sleep(0.5)


COMMANDS = (worker, up)
