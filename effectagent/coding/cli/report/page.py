"""A report as one HTML page that runs no script and fetches nothing.

Whatever a user, a model or a tool wrote goes through `_text`.
"""

import html
import math
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.resources import files
from itertools import groupby

from effectagent.coding.cli.calls import shortened
from effectagent.coding.cli.output import plain, plural
from effectagent.coding.cli.report import Action, Edit, Report, words

_BUDGET = 3_000_000  # Characters of replaced messages and calls on a page, shared out evenly.
_SHORTEST_EXCERPT = 60
_OPEN_UP_TO = 10  # Compactions, beyond which they start folded.
_TROUBLES = ("failed", "denied", "unfinished")
_DIFF_TAGS = {"+": "ins", "-": "del"}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_READABLE = 250  # Steps that one chart can tell apart.
_WIDTH, _HEIGHT = 1000, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 984, 28, 244
_CROWDED = 60  # Marks on one chart.
_DOT, _DIAMOND = (18, "m0,-4a4,4 0 1 0 .01,0z"), (7, "m0,-6l6,6l-6,6l-6,-6z")  # Height and path.
_TICK = "m0,-4v8h1v-8z"


def _text(text: str) -> str:
    return html.escape(plain(text))


def to_html(report: Report) -> str:
    """The whole page. Save it as UTF-8."""
    sessions, info = report.sessions, report.view.info
    excerpts = sum(len(edit.replaced) for each in sessions for edit in each.edits)
    excerpts += 2 * sum(len(each.actions) for each in sessions)  # Most have two texts.
    share = max(_BUDGET // max(excerpts, 1), _SHORTEST_EXCERPT)
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    title, began = _text(info.title or info.id), datetime.fromtimestamp(info.created, UTC)
    tiles = zip(words.COLUMNS, words.figures(*sessions), strict=True)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{style}</style><main><h1>{title}</h1>",
        f'<p class="quiet">{_status(report)} {_about(report)} · {began:%Y-%m-%d %H:%M} UTC</p>',
        f"<dl>{''.join(f'<div><dt>{name}</dt><dd>{cell}</dd></div>' for name, cell in tiles)}</dl>",
        *_story(report, "s0-", share, *_table(report)),
    ]
    for number, each in enumerate(sessions[1:], 1):
        parts += [
            f"<details><summary>Subagent <b>{_text(each.view.profile.name)}</b> {_status(each)} ",
            f'<span class="quiet">{_text(each.view.info.title)}</span></summary>',
            f'<div id="s{number}"><p class="quiet">{_about(each)}</p>',
            *_story(each, f"s{number}-", share),
            "</div></details>",
        ]
    return "\n".join([*parts, "</main></html>\n"])


def _status(report: Report) -> str:
    return f'<span class="status {report.view.status}">{report.view.status}</span>'


def _about(report: Report) -> str:
    return f"session <code>{_text(report.view.info.id)}</code> · {_text(report.model or 'remote')}"


def _table(report: Report) -> Iterator[str]:
    if not report.subagents:
        return
    yield '<h2>Agents</h2><div class="table"><table><tr><th>Agent<th>Task<th>Status'
    yield "".join(f"<th>{heading}" for heading in words.COLUMNS)
    for number, (branch, each) in enumerate(words.branches(report)):
        name = _text(each.view.profile.name)
        name = f'<code>{branch}</code><a href="#s{number}">{name}</a>' if branch else name
        cells = name, _text(each.view.info.title), _status(each), *words.figures(each)
        yield f"<tr><td>{'<td>'.join(cells)}"
    yield "</table></div>"


def _story(report: Report, anchor: str, share: int, *table: str) -> Iterator[str]:
    if report.steps and report.model is not None:
        yield from _context(report, anchor)
    yield from (*table, *_actions(report, share))
    if report.edits:
        yield '<h2>What left the context</h2><div class="edits">'
        unfolded = " open" * (len(report.edits_of("compaction")) <= _OPEN_UP_TO)
        for number, edit in enumerate(report.edits):
            yield _edit(edit, f"{anchor}{number}", share, unfolded)
        yield "</div>"
    failure = report.view.failure
    if text := failure.message if failure else report.view.answer:
        yield f'<h2>{"Error" if failure else "Answer"}</h2><pre class="prose">{_text(text)}</pre>'


def _context(report: Report, anchor: str) -> Iterator[str]:
    step, count = report.steps[-1], len(report.steps)
    limit = f"trigger {step.trigger:,}" if step.trigger else "no trigger"
    yield '<figure><figcaption><h2>Context size by step, in tokens</h2><p class="legend">'
    yield '<span class="size">context</span><span class="cached">read from cache</span>'
    yield f'<span class="trigger">{limit} (window {step.window:,})</span>'
    yield '<span class="prune">prune</span><span class="compaction">compaction</span></p>'
    yield from ("</figcaption>", *_chart(report, anchor, 0, count))
    if count > _READABLE:
        yield f"<details><summary>{_READABLE} steps at a time</summary>"
        for first in range(0, count, _READABLE):
            yield from _chart(report, anchor, first, min(first + _READABLE, count))
        yield "</details>"
    yield "</figure>"


def _actions(report: Report, share: int) -> Iterator[str]:
    counts: Counter[str] = Counter(action.kind for action in report.actions)
    if not (calls := counts.total() - counts["prompt"] - counts["remark"]):
        return
    troubles = (f", {counts[kind]:,} {kind}" for kind in _TROUBLES if counts[kind])
    yield f'<h2>What it did <span class="quiet">{plural(calls, "call")}{"".join(troubles)}'
    yield '</span></h2><div class="actions">'
    for action in report.actions:
        yield _action(action, action.id in report.view.rewound, share)
    yield "</div>"


def _action(action: Action, rewound: bool, share: int) -> str:
    mark = ' <span class="status quiet">rewound</span>' * rewound
    if action.kind in ("prompt", "remark"):
        return f'<p class="{action.kind}">{_text(action.title)}{mark}</p>'
    if action.kind != "done":
        mark = f' <span class="status {action.kind}">{action.kind}</span>{mark}'
    rows = shortened(action.diff, share).split("\n") if action.diff else []
    diff = "".join("<{0}>{1}</{0}>".format(_DIFF_TAGS.get(r[:1], "span"), _text(r)) for r in rows)
    arguments, output = (_text(shortened(t, share)) for t in (action.arguments, action.output))
    parts = {"arguments": arguments, "diff": diff, "output": output}.items()
    body = "".join(f'<pre class="{name}">{text}</pre>' for name, text in parts if text)
    return f"<details><summary><code>{_text(action.title)}</code>{mark}</summary>{body}</details>"


def _edit(edit: Edit, id: str, share: int, unfolded: str) -> str:
    heading = words.describe(edit).capitalize()
    if not edit.kept:
        return f'<p class="{edit.kind}" id="{id}">{heading}</p>'
    replaced = "".join(
        f"<b>{_text(speaker)} <i>{_text(entry)}</i></b>{_text(shortened(text.strip(), share))}"
        for entry, speaker, text in edit.replaced
    )
    # A link to an id inside `details` unfolds it.
    return (
        f'<details{unfolded}><summary class="compaction">{heading}</summary>'
        f"<p>{words.account(edit.kept, edit.usage).capitalize()}.</p>"
        f'<div class="pair" id="{id}"><section><h3>Replaced</h3><pre>{replaced}</pre></section>'
        f'<section><h3>Summary</h3><pre class="prose">{_text(edit.summary)}</pre></section>'
        "</div></details>"
    )


def _chart(report: Report, anchor: str, first: int, last: int) -> Iterator[str]:
    """The steps after `first` up to `last`. Marks link to `anchor` plus the edit's number."""
    steps = dict(enumerate(report.steps[first:last], first + 1))
    edits = {n: e for n, e in enumerate(report.edits) if first < max(e.step, 1) <= last}
    # A step is at its number, and an edit between two steps.
    sizes: list[tuple[float, int]] = [(n, step.tokens) for n, step in steps.items()]
    sizes += [(e.step + 0.5, size) for e in edits.values() for size in (e.before, e.after)]
    sizes.sort(key=lambda point: point[0])
    top = 1.04 * max(*(size for _, size in sizes), *(s.trigger or 1 for s in steps.values()))

    def x(step: float) -> float:
        return round(_LEFT + (step - first - 0.5) / (last - first) * (_RIGHT - _LEFT), 1)

    def y(tokens: float) -> float:
        return round(_BOTTOM - tokens / top * (_BOTTOM - _TOP), 1)

    dense = " class=dense" * (len(steps) > _READABLE)
    about = f"Context size in tokens, steps {first + 1} to {last}"
    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}"{dense} role="img" aria-label="{about}">'
    for tokens in _ticks(0, top, 5):
        yield f'<path class="grid" d="M{_LEFT},{y(tokens)}H{_RIGHT}"/>'
        yield f'<text class="y" x="{_LEFT - 8}" y="{y(tokens)}" dy="4">{words.short(tokens)}</text>'
    for n in _ticks(first + 1, last, 12):
        yield f'<text class="x" x="{x(n)}" y="{_BOTTOM + 18}">{n:,}</text>'
    cached: list[tuple[float, int]] = [(n, step.usage.cache_read) for n, step in steps.items()]
    for kind, points in (("cached", cached), ("area", sizes)):
        path = " ".join(f"{x(n)},{y(size)}" for n, size in points)
        floor = f"{x(points[-1][0])},{_BOTTOM} {x(points[0][0])},{_BOTTOM}"
        yield f'<polygon class="{kind}" points="{path} {floor}"/>'
    yield f'<polyline class="size" points="{path}"/>'
    # The trigger moves when a refusal shows the real window, or a later run has other settings.
    for limit, alike in groupby(steps, lambda n: steps[n].trigger):
        if limit and (span := list(alike)):
            yield f'<path class="trigger" d="M{x(span[0] - 0.5)},{y(limit)}H{x(span[-1] + 0.5)}"/>'
    for n, step in () if dense else steps.items():
        title = f"<title>step {n:,}: {step.tokens:,} tokens</title>"
        yield f'<circle class="step" cx="{x(n)}" cy="{y(step.tokens)}" r="2">{title}</circle>'
    for n, edit in edits.items():  # Above the plot: a dot or a diamond, or if crowded, a tick.
        at, (height, shape) = x(edit.step + 0.5), _DOT if edit.kind == "prune" else _DIAMOND
        yield f'<a class="{edit.kind}" href="#{anchor}{n}"><title>{words.describe(edit)}</title>'
        if len(edits) <= _CROWDED:
            yield f'<path class="drop" d="M{at},{height}V{y(edit.after)}"/>'
        yield f'<path d="M{at},{height}{_TICK if len(edits) > _CROWDED else shape}"/></a>'
    yield "</svg>"


def _ticks(low: int, high: float, most: int) -> range:
    """Round numbers from `low` to `high`."""
    rough = max((high - low) / most, 1)
    power = 10 ** int(math.log10(rough))
    gap = next(power * n for n in (1, 2, 5, 10) if power * n >= rough)
    return range(-(-low // gap) * gap, int(high) + 1, gap)
