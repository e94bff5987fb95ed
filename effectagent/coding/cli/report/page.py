"""A report as one HTML page that runs no script and fetches nothing.

Whatever a user, a model or a tool wrote goes through `_text`.
"""

from __future__ import annotations

import html
import math
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.resources import files

from attrs import frozen

from effectagent.coding.cli.output import plain
from effectagent.coding.cli.report import words
from effectagent.coding.cli.report.facts import Action, Edit, Excerpt, Report, shortened

_BUDGET = 3_000_000  # Characters of replaced messages and calls on a page, shared out evenly.
_SHORTEST_EXCERPT = 60
_OPEN_UP_TO = 10  # Compactions, beyond which they start folded.
_TROUBLES = ("failed", "denied", "unfinished")
_DIFF_TAGS = {"+": "ins", "-": "del"}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LEGEND = (
    '<p class="legend"><span class="size">context</span><span class="cached">read from cache</span>'
    '<span class="trigger">{trigger}</span><span class="prune">prune</span>'
    '<span class="compaction">compaction</span></p>'
)
READABLE = 250  # Steps that one chart can tell apart.
_WIDTH, _HEIGHT = 1000, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 984, 28, 244


def _text(text: str) -> str:
    return html.escape(plain(text))


def to_html(report: Report) -> str:
    """The whole page. Save it as UTF-8."""
    sessions = [each for _, each in report.tree()]
    excerpts = sum(len(edit.replaced) for each in sessions for edit in each.edits)
    excerpts += 2 * sum(len(each.actions) for each in sessions)  # Most have two texts.
    share = max(_BUDGET // max(excerpts, 1), _SHORTEST_EXCERPT)
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    title = _text(report.info.title or report.info.id)
    began = datetime.fromtimestamp(report.info.created, UTC)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{style}</style><main><h1>{title}</h1>",
        f'<p class="quiet">{_status(report)} {_about(report)} · {began:%Y-%m-%d %H:%M} UTC</p>',
        _tiles(report, sessions),
        *_context(report, "s0-"),
        *_table(report),
        *_story(report, "s0-", share),
    ]
    for number, each in enumerate(sessions[1:], 1):
        parts += [
            f"<details><summary>Subagent <b>{_text(each.agent)}</b> {_status(each)} ",
            f'<span class="quiet">{_text(each.info.title)}</span></summary>',
            f'<div id="s{number}"><p class="quiet">{_about(each)}</p>',
            *_context(each, f"s{number}-"),
            *_story(each, f"s{number}-", share),
            "</div></details>",
        ]
    return "\n".join([*parts, "</main></html>\n"])


def _status(report: Report) -> str:
    return f'<span class="status {report.status}">{report.status}</span>'


def _about(report: Report) -> str:
    model = "remote" if report.model is None else report.model
    return f"session <code>{_text(report.info.id)}</code> · {_text(model)}"


def _tiles(report: Report, sessions: list[Report]) -> str:
    """Sums over the whole tree."""
    tiles = {
        "Steps": f"{sum(len(each.steps) for each in sessions):,}",
        "Prunes": f"{sum(len(each.prunes) for each in sessions):,}",
        "Compactions": f"{sum(len(each.compactions) for each in sessions):,}",
        "Tokens": words.tokens(report.total),
        "Input read from cache": words.cached(report.total),
        "Cost": words.cost(sessions),
    }
    cells = (f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in tiles.items())
    return f"<dl>{''.join(cells)}</dl>"


def _context(report: Report, anchor: str) -> Iterator[str]:
    if not report.steps or report.model is None:
        return
    step = report.steps[-1]
    limit = f"trigger {step.trigger:,}" if step.trigger else "no trigger"
    yield "<figure><figcaption><h2>Context size by step, in tokens</h2>"
    yield _LEGEND.format(trigger=f"{limit} (window {step.window:,})")
    yield f"</figcaption>{chart(report, anchor)}"
    if len(report.steps) > READABLE:
        yield f"<details><summary>{READABLE} steps at a time</summary>"
        for first in range(0, len(report.steps), READABLE):
            yield chart(report, anchor, first, first + READABLE)
        yield "</details>"
    yield "</figure>"


def _table(report: Report) -> Iterator[str]:
    if not report.subagents:
        return
    yield '<h2>Agents</h2><div class="table"><table><tr><th>Agent<th>Task<th>Status'
    yield "".join(f"<th>{heading}" for heading in words.COLUMNS)
    for number, (depth, each) in enumerate(report.tree()):
        name = f'└ <a href="#s{number}">{_text(each.agent)}</a>' if depth else _text(each.agent)
        yield f'<tr><td style="text-indent:{max(depth - 1, 0)}em">{name}'
        yield f"<td>{_text(each.info.title)}<td>{_status(each)}"
        yield "".join(f"<td>{cell}" for cell in words.figures(each))
    yield "</table></div>"


def _story(report: Report, anchor: str, share: int) -> Iterator[str]:
    yield from _actions(report, share)
    if report.edits:
        yield '<h2>What left the context</h2><div class="edits">'
        unfolded = " open" * (len(report.compactions) <= _OPEN_UP_TO)
        for number, edit in enumerate(report.edits):
            yield _edit(edit, f"{anchor}{number}", share, unfolded)
        yield "</div>"
    if report.error or report.text:
        yield f"<h2>{'Error' if report.error else 'Answer'}</h2>"
        yield f'<pre class="prose">{_text(report.error or report.text)}</pre>'


def _actions(report: Report, share: int) -> Iterator[str]:
    counts: Counter[str] = Counter(action.kind for action in report.actions)
    if not (calls := counts.total() - counts["prompt"] - counts["remark"]):
        return
    troubles = (f", {counts[kind]:,} {kind}" for kind in _TROUBLES if counts[kind])
    yield f'<h2>What it did <span class="quiet">{words.plural(calls, "call")}{"".join(troubles)}'
    yield '</span></h2><div class="actions">'
    for action in report.actions:
        yield _action(action, action.id in report.rewound, share)
    yield "</div>"


def _action(action: Action, rewound: bool, share: int) -> str:
    mark = ' <span class="status quiet">rewound</span>' * rewound
    if action.kind in ("prompt", "remark"):
        return f'<p class="{action.kind}">{_text(action.title)}{mark}</p>'
    if action.kind != "done":
        mark = f' <span class="status {action.kind}">{action.kind}</span>{mark}'
    rows = shortened(action.diff, share).split("\n") if action.diff else []
    tags = (_DIFF_TAGS.get(row[:1], "span") for row in rows)
    diff = "".join(f"<{tag}>{_text(row)}</{tag}>" for tag, row in zip(tags, rows, strict=True))
    arguments, output = (
        _text(shortened(text, share)) for text in (action.arguments, action.output)
    )
    parts = zip(("arguments", "diff", "output"), (arguments, diff, output), strict=True)
    body = "".join(f'<pre class="{name}">{text}</pre>' for name, text in parts if text)
    return f"<details><summary><code>{_text(action.title)}</code>{mark}</summary>{body}</details>"


def _edit(edit: Edit, id: str, share: int, unfolded: str) -> str:
    heading = words.describe(edit).capitalize()
    if edit.kind != "compaction":
        return f'<p class="{edit.kind}" id="{id}">{heading}</p>'
    # A link to an id inside `details` unfolds it.
    return (
        f'<details{unfolded}><summary class="compaction">{heading}</summary>'
        f"<p>{words.account(edit).capitalize()}.</p>"
        f'<div class="pair" id="{id}"><section><h3>Replaced</h3>'
        f"<pre>{''.join(_excerpt(each, share) for each in edit.replaced)}</pre></section>"
        f'<section><h3>Summary</h3><pre class="prose">{_text(edit.summary)}</pre></section>'
        "</div></details>"
    )


def _excerpt(excerpt: Excerpt, share: int) -> str:
    shown = excerpt.text[:share]
    rest = excerpt.length - len(shown)
    more = f"<i> … {words.plural(rest, 'more character')}</i>" if rest else ""
    return f"<b>{_text(excerpt.speaker)} <i>{_text(excerpt.id)}</i></b>{_text(shown.strip())}{more}"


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
