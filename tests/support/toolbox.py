"""An operator's tools. Each notes its call in `calls.log` in the working folder."""

import asyncio
import datetime
import time
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field


def note(line):
    with Path("calls.log").open("a") as log:
        log.write(f"{line}\n")


def weather(city: Annotated[str, Field(description="In English.")], unit: Literal["C", "F"] = "C") -> dict:
    """Today's weather in a city."""
    note(f"weather {city}")
    return {"city": city, "degrees": 21, "unit": unit, "on": datetime.date(2030, 1, 31)}


async def add(a: int, schema: int = Field(1, ge=0)) -> int:
    await asyncio.sleep(0)
    return a + schema


def wait_for(file: str, after_making: str = "") -> str:
    """Wait until a file exists."""
    note(f"wait_for {file}")
    if after_making:
        Path(after_making).touch()
    path, deadline = Path(file).absolute(), time.monotonic() + 120
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return f"{file} is there"


def broken(how: str) -> str:
    raise {"exit": SystemExit(3), "value": ValueError("no such \x00 city")}[how]


def untyped(city):
    return city


NAMES = ("weather", "add", "wait_for", "broken")
REGISTERED = {name: f"tests.support.toolbox:{name}" for name in NAMES}
