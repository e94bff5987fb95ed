"""How figures are put, the same on a terminal and on a page."""

from __future__ import annotations

from collections.abc import Iterable

from effectagent.coding.cli.report.facts import Edit, Report, cache_share
from effectagent.domain import Usage

COLUMNS = ("Steps", "Prunes", "Compactions", "Tokens", "Cached", "Cost")
_REASONS = {
    "tokens": "the token trigger",
    "messages": "the message trigger",
    "refused": "the provider refused the request",
    "manual": "asked for",
    "strategy": "the strategy's own trigger",
}


def figures(report: Report) -> tuple[str, ...]:
    """One session's cells under `COLUMNS`."""
    counts = (len(report.steps), len(report.prunes), len(report.compactions))
    return (*(f"{n:,}" for n in counts), tokens(report.usage), cached(report.usage), cost([report]))


def tokens(usage: Usage) -> str:
    return f"{usage.total:,}" if usage.total else "-"


def cached(usage: Usage) -> str:
    share = cache_share(usage)
    return "-" if share is None else f"{share:.0%}"


def cost(reports: Iterable[Report]) -> str:
    """A call with no price makes the sum a lower bound, and never counts as free."""
    reports = list(reports)
    priced = sum(report.priced for report in reports)
    dollars = f"${priced:,.2f}" if priced >= 1 else f"${priced:.4f}"
    costs = [report.usage.cost for report in reports if report.steps]
    if not costs:
        return "-"
    if None in costs:
        return f"at least {dollars}" if priced else "unknown"
    return dollars


def short(count: float) -> str:
    """For an axis."""
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:.4g}{suffix}"
    return f"{count:.0f}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe(edit: Edit) -> str:
    if edit.kind == "rewind":
        what = f"took back {plural(len(edit.ids), 'message')}" if edit.ids else "undid a rewind"
        return f"rewind after step {edit.step:,}: {edit.before:,} to {edit.after:,} tokens, {what}"
    verb, noun = ("hid", "result") if edit.kind == "prune" else ("replaced", "message")
    return (
        f"{edit.kind} after step {edit.step:,}: {edit.before:,} to {edit.after:,} tokens, "
        f"{verb} {plural(len(edit.ids), noun)} ({_REASONS[edit.reason]})"
    )


def account(edit: Edit) -> str:
    """What a compaction kept, what it had no room for, and what it cost."""
    if not (kept := edit.kept):
        return ""
    clipped = f" ({kept.clipped:,} clipped)" * bool(kept.clipped)
    parts = {
        f"{plural(kept.messages, 'message')} whole": True,
        f"{plural(kept.said, 'earlier message')} of the user{clipped}": kept.said,
        f"{plural(kept.instructions, 'set')} of instructions": kept.instructions,
        f"{kept.notes:,} tokens of notes": kept.notes,
    }
    missing = {
        f"{plural(kept.unsaid, 'earlier message')} of the user": kept.unsaid,
        f"{plural(kept.unloaded, 'set')} of instructions": kept.unloaded,
    }
    clauses = [
        f"{verb} {', '.join(part for part, shown in each.items() if shown)}"
        for verb, each in (("kept", parts), ("dropped", missing))
        if any(each.values())
    ]
    usage, price = edit.usage, "no reported tokens"
    if usage.total:
        dollars = "" if usage.cost is None else f", ${usage.cost:.4f}"
        price = f"{usage.total:,} tokens, {cached(usage)} cached{dollars}"
    return "; ".join([*clauses, f"cost {price}"])
