"""The layout of the dashboard's plot of cost against quality."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shunter.tasks.money import format_usd

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 700, 16, 236
_LABEL_HEIGHT, _LABEL_WIDTH = 15, 110


class Mark(NamedTuple):
    name: str
    x: float
    y: float
    label_y: float
    description: str


@dataclass(frozen=True, slots=True)
class Plot:
    marks: list[Mark]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def plot(points: Mapping[str, tuple[float, float]]) -> Plot | None:
    """Place each model by its cost of 1,000 calls, on a log scale, and its quality."""
    if not points:
        return None
    paid = [cost for cost, _ in points.values() if cost > 0] or [1]
    free = any(cost <= 0 for cost, _ in points.values())
    low, high = math.floor(math.log10(min(paid))), math.floor(math.log10(max(paid))) + 1
    if free:
        low -= 1  # Free models get a tick of their own.
    tenths = min(8, math.floor(10 * min(quality for _, quality in points.values()) - 0.2))
    floor = max(0, tenths // 2 * 2) / 10

    def x(power: float) -> float:
        return round(_LEFT + (power - low) / (high - low) * (_RIGHT - _LEFT), 1)

    def y(quality: float) -> float:
        return round(_BOTTOM - (quality - floor) / (1 - floor) * (_BOTTOM - _TOP), 1)

    marks: list[Mark] = []
    for name, (cost, quality) in sorted(points.items(), key=lambda point: -point[1][1]):
        across = x(math.log10(cost) if cost > 0 else low)
        label_y = max([y(quality), *(m.label_y + _LABEL_HEIGHT for m in marks if abs(m.x - across) < _LABEL_WIDTH)])
        marks.append(Mark(name, across, y(quality), label_y, f"{name}: {quality:.2f} at {format_usd(cost)}"))
    x_ticks = [(x(p), "free" if free and p == low else f"${10.0**p:,.{max(0, -p)}f}") for p in range(low, high + 1)]
    levels = (floor + (1 - floor) * n / 4 for n in range(5))
    return Plot(marks, x_ticks, [(y(level), f"{level:.2f}") for level in levels])
