"""The chart of context size by step, as SVG. Nothing in it is text from a user or a model."""

from __future__ import annotations

import math
from collections.abc import Iterator

from attrs import frozen

from effectagent.coding.cli.report import words
from effectagent.coding.cli.report.facts import Edit, Report

READABLE = 250  # Steps that one chart can tell apart.
_WIDTH, _HEIGHT = 1000, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 984, 28, 244


def chart(report: Report, anchor: str, first: int = 0, last: int | None = None) -> str:
    """The steps after `first` up to `last`. Marks link to `anchor` plus the edit's number."""
    steps = report.steps[first:last]
    last = first + len(steps)
    edits = [(n, e) for n, e in enumerate(report.edits) if first < max(e.step, 1) <= last]
    # A step is at its number, and an edit between two steps.
    points: list[tuple[float, int]] = [(n, s.tokens) for n, s in enumerate(steps, first + 1)]
    points += [(e.step + 0.5, size) for _, e in edits for size in (e.before, e.after)]
    points.sort(key=lambda point: point[0])
    limits = [(n, s.trigger) for n, s in enumerate(steps, first + 1)]
    top = max(*(size for _, size in points), *(limit or 1 for _, limit in limits))
    frame = _Frame(first, last, top * 1.04)

    path = " ".join(frame.at(*point) for point in points)
    floor = f"{frame.at(points[-1][0], 0)} {frame.at(points[0][0], 0)}"
    parts = [*frame.axes(), f'<polygon class="area" points="{path} {floor}"/>']
    if any(step.usage.cache_read for step in steps):
        cached = " ".join(frame.at(n, s.usage.cache_read) for n, s in enumerate(steps, first + 1))
        ends = f"{frame.at(last, 0)} {frame.at(first + 1, 0)}"
        parts.append(f'<polygon class="cached" points="{cached} {ends}"/>')
    parts += [f'<polyline class="size" points="{path}"/>', *frame.trigger(limits)]
    if len(steps) <= READABLE:
        parts += [
            f'<circle class="step" cx="{frame.x(n):.1f}" cy="{frame.y(s.tokens):.1f}" r="2">'
            f"<title>step {n:,}: {s.tokens:,} tokens</title></circle>"
            for n, s in enumerate(steps, first + 1)
        ]
    parts += [frame.mark(edit, f"{anchor}{n}", len(edits) > 60) for n, edit in edits]
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}"{" class=dense" * (len(steps) > READABLE)} '
        f'role="img" aria-label="Context size in tokens, steps {first + 1} to {last}">'
        f"{''.join(parts)}</svg>"
    )


@frozen
class _Frame:
    first: int
    last: int
    top: float

    def x(self, step: float) -> float:
        return _LEFT + (step - self.first - 0.5) / (self.last - self.first) * (_RIGHT - _LEFT)

    def y(self, tokens: float) -> float:
        return _BOTTOM - tokens / self.top * (_BOTTOM - _TOP)

    def at(self, step: float, tokens: float) -> str:
        return f"{self.x(step):.1f},{self.y(tokens):.1f}"

    def axes(self) -> Iterator[str]:
        for tokens in _ticks(0, self.top, 5):
            y = self.y(tokens)
            yield f'<path class="grid" d="M{_LEFT},{y:.1f}H{_RIGHT}"/>'
            yield f'<text class="y" x="{_LEFT - 8}" y="{y + 4:.1f}">{words.short(tokens)}</text>'
        for step in _ticks(self.first + 1, self.last, 12):
            yield f'<text class="x" x="{self.x(step):.1f}" y="{_BOTTOM + 18}">{step:,}</text>'

    def trigger(self, limits: list[tuple[int, int | None]]) -> Iterator[str]:
        """It moves when a refusal shows the real window, or a later run has other settings."""
        start = self.first + 1
        for (step, limit), (_, following) in zip(limits, [*limits[1:], (0, 0)], strict=True):
            if limit != following:
                if limit:
                    line = f"M{self.at(start - 0.5, limit)}H{self.x(step + 0.5):.1f}"
                    yield f'<path class="trigger" d="{line}"/>'
                start = step + 1

    def mark(self, edit: Edit, target: str, crowded: bool) -> str:
        """Above the plot: a dot for a prune and a diamond for a compaction, or else ticks."""
        x, y = self.x(edit.step + 0.5), 18 if edit.kind == "prune" else 7
        if crowded:
            shape = f'<path d="M{x:.1f},{y - 4}v8h1v-8z"/>'
        else:
            shape = f'<path class="drop" d="M{x:.1f},{y}V{self.y(edit.after):.1f}"/>'
            diamond = f'<path d="M{x:.1f},{y - 6}l6,6l-6,6l-6,-6z"/>'
            shape += f'<circle cx="{x:.1f}" cy="{y}" r="4"/>' if edit.kind == "prune" else diamond
        title = f"<title>{words.describe(edit)}</title>"
        return f'<a class="{edit.kind}" href="#{target}">{title}{shape}</a>'


def _ticks(low: int, high: float, most: int) -> range:
    """Round numbers from `low` to `high`."""
    rough = max((high - low) / most, 1)
    power = 10 ** int(math.log10(rough))
    gap = next(power * n for n in (1, 2, 5, 10) if power * n >= rough)
    return range(-(-low // gap) * gap, int(high) + 1, gap)
