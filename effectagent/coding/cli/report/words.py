"""A report as text for a terminal, and the wording of its figures, which the page shares."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from effectagent.coding.cli import output
from effectagent.coding.cli.output import REASONS, line, plain, plural
from effectagent.coding.cli.report import Edit, Kept, Report, cache_share
from effectagent.domain import Usage

COLUMNS = ("Steps", "Prunes", "Compactions", "Tokens", "Cached", "Cost")
_HEIGHT = 10
_WIDEST = 100
_AXIS = 9
_EDITS_LISTED = 8
_BLOCKS = " ▁▂▃▄▅▆▇█"
_ASCII = str.maketrans("▁▂▃▄▅▆▇█╌│├└─…", "....####-|+`-~")
_COLOURS = {"done": "green", "failed": "red", "paused": "yellow", "open": "cyan"}
_MARKS = {"prune": ("p", "yellow"), "compaction": ("C", "magenta"), "rewind": ("R", "blue")}


def figures(*reports: Report) -> list[str]:
    """The cells under `COLUMNS`, summed over these sessions."""
    kinds = Counter(edit.kind for each in reports for edit in each.edits)
    counts = sum(len(each.steps) for each in reports), kinds["prune"], kinds["compaction"]
    usage = sum((each.view.spent for each in reports), Usage())
    tokens = f"{usage.total:,}" if usage.total else "-"
    return [*(f"{n:,}" for n in counts), tokens, cached(usage), cost(reports)]


def branches(report: Report, own: str = "", below: str = "") -> Iterator[tuple[str, Report]]:
    """Its `sessions`, each with the lines that lead to it in a drawing of the tree."""
    yield own, report
    for child in report.subagents:
        joint, trunk = ("└─ ", "   ") if child is report.subagents[-1] else ("├─ ", "│  ")
        yield from branches(child, below + joint, below + trunk)


def cached(usage: Usage) -> str:
    return "-" if (share := cache_share(usage)) is None else f"{share:.0%}"


def cost(reports: Sequence[Report]) -> str:
    """A call with no price makes the sum a lower bound, and never counts as free."""
    priced = sum(report.priced for report in reports)
    dollars = f"${priced:,.2f}" if priced >= 1 else f"${priced:.4f}"
    costs = [report.view.spent.cost for report in reports if report.steps]
    if None in costs:
        return f"at least {dollars}" if priced else "unknown"
    return dollars if costs else "-"


def short(count: float) -> str:
    """For an axis."""
    size, suffix = (1e6, "M") if count >= 1e6 else (1e3, "k")
    return f"{count / size:.4g}{suffix}" if count >= size else f"{count:.0f}"


def describe(edit: Edit) -> str:
    what = {
        "prune": f"hid {plural(len(edit.ids), 'result')} ({REASONS[edit.reason]})",
        "compaction": f"replaced {plural(len(edit.ids), 'message')} ({REASONS[edit.reason]})",
        "rewind": f"took back {plural(len(edit.ids), 'message')}" if edit.ids else "undid a rewind",
    }[edit.kind]
    return f"{edit.kind} after step {edit.step:,}: {edit.before:,} to {edit.after:,} tokens, {what}"


def account(kept: Kept, usage: Usage) -> str:
    """What a compaction kept, what it had no room for, and what it cost."""

    def parts(said: int, instructions: int, remark: str = "") -> list[str]:
        found = [f"{plural(said, 'earlier message')} of the user{remark}"] * bool(said)
        return found + [f"{plural(instructions, 'set')} of instructions"] * bool(instructions)

    stayed = [f"{plural(kept.messages, 'message')} whole"]
    stayed += parts(kept.said, kept.instructions, f" ({kept.clipped} clipped)" * bool(kept.clipped))
    stayed += [f"{kept.notes:,} tokens of notes"] * bool(kept.notes)
    lost = ", ".join(parts(kept.unsaid, kept.unloaded))
    dollars = "" if usage.cost is None else f", ${usage.cost:.4f}"
    price = f"{usage.total:,} tokens, {cached(usage)} cached{dollars}"
    price = price if usage.total else "no reported tokens"
    return f"kept {', '.join(stayed)}{lost and f'; dropped {lost}'}; cost {price}"


def render(report: Report) -> None:
    """Print the tree of subagents and the chart of the context."""
    console = output.console()
    with console.capture() as captured:
        console.print(*_parts(report, min(console.width, _WIDEST)), sep="\n")
    text = captured.get().translate(_ASCII if console.options.ascii_only else {})
    print(text.encode(console.encoding, "replace").decode(console.encoding), end="")


def _parts(report: Report, width: int) -> Iterator[RenderableType]:
    view, total = report.view, report.total
    yield Text.assemble((line(view.info.id, 200), "bold"), "  ", line(view.info.title))
    used = f"{total.total:,} tokens, {cached(total)} cached, cost {cost(report.sessions)}"
    yield f"{line(report.model or 'remote')}, {used if total.total else 'no usage reported'}"
    if view.failure:
        yield Text(f"error: {line(view.failure.message, 500)}", "red")
    yield Text()
    yield _table(report)
    if report.model == "workflow":
        counts = Counter(each.kind for each in report.actions if each.kind != "prompt")
        yield Text(f"\nIts work: {', '.join(f'{n:,} {kind}' for kind, n in counts.items())}")
        for each in [each for each in report.actions if each.kind == "unfinished"][:20]:
            yield Text(f"  unfinished: {line(each.title, width - 14)}")
    if report.steps and report.model is not None:
        yield Text("\nContext size by step, in tokens", "bold")
        room, step = max(width - _AXIS - 1, 10), report.steps[-1]
        yield from _chart(report, room, 0)
        if len(report.steps) > 3 * room:  # The whole shows only its peaks.
            yield from _chart(report, room, len(report.steps) - room)
        limit = f"╌ trigger {step.trigger:,}" if step.trigger else "no trigger"
        peak = max(each.tokens for each in report.steps)
        yield Text(f"{'':{_AXIS}}{limit}, window {step.window:,}, peak {peak:,}", "dim")
    if report.edits:
        yield Text()
    if (earlier := len(report.edits) - _EDITS_LISTED) > 0:
        yield Text(f"({earlier:,} earlier ones are in --html and --json)", "dim")
    for edit in report.edits[-_EDITS_LISTED:]:
        yield Text.assemble(_MARKS[edit.kind], " ", describe(edit))
        if edit.kept:
            yield Text(f"  {account(edit.kept, edit.usage)}", "dim")
    if view.answer:
        yield Text.assemble(("\nAnswer: ", "bold"), line(view.answer, 500))


def _table(report: Report) -> RenderableType:
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, 2), header_style="bold")
    table.add_column("Agent", overflow="fold")
    table.add_column("Status")
    for heading in COLUMNS:
        table.add_column(heading, justify="right", overflow="fold")
    for branch, each in branches(report):
        task = plain(f" {each.view.info.id.rpartition('/')[2]}") if branch else ""
        name = Text.assemble((branch, "dim"), line(each.view.profile.name, 40), (task, "dim"))
        table.add_row(name, Text(each.view.status, _COLOURS[each.view.status]), *figures(each))
    return table


def _chart(report: Report, room: int, first: int) -> Iterator[Text]:
    """The steps after `first`. Where a column stands for many steps, it shows the largest."""
    count = len(report.steps) - first
    width = room if count > room else count * min(room // count, 4)
    starts = [first + column * count // width for column in range(width + 1)]
    spans = [report.steps[a : max(b, a + 1)] for a, b in pairwise(starts)]
    sizes = [max(step.tokens for step in span) for span in spans]
    triggers = [span[-1].trigger or 0 for span in spans]
    top = max(*sizes, *triggers, 1)
    for row in reversed(range(_HEIGHT)):
        label = short(top * (row + 1) / _HEIGHT) if (row + 1) % 5 == 0 else ""
        text = Text.assemble((f"{label:>{_AXIS - 2}} │", "dim"))
        for size, limit in zip(sizes, triggers, strict=True):
            eighths = min(-(-size * _HEIGHT * 8 // top) - row * 8, 8)
            trigger = "╌" if row < limit * _HEIGHT / top <= row + 1 else " "
            text.append(*(_BLOCKS[eighths], "cyan") if eighths > 0 else (trigger, "red"))
        text.rstrip()
        yield text

    marks = [("─", "dim")] * width
    for edit in report.edits_of("prune") + report.edits_of("compaction"):  # The latter on top.
        if edit.step >= first:
            marks[min((edit.step - first) * width // count, width - 1)] = _MARKS[edit.kind]
    yield Text.assemble((f"{0:>{_AXIS - 2}} └", "dim"), *marks)
    left, right = f"{first + 1:,}", f" {first + count:,}" if count > 1 else ""
    yield Text(f"{'step':>{_AXIS - 2}}  {left}{right.rjust(width - len(left))}".rstrip(), "dim")
