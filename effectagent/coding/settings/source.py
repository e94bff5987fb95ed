"""One settings file, and what all of them come to."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from glob import escape
from pathlib import Path
from typing import Any

from attrs import Factory, define, evolve

from effectagent.backends.agent_files.spelling import mended
from effectagent.backends.local.text import Findings, read_json
from effectagent.backends.rules.builtin import PATH_TOOLS, idle_pattern, unknown_tool
from effectagent.coding.hooks.running import CommandHook
from effectagent.domain import Rule

# Other products' tools that have no counterpart here, so that a rule on one has nothing to guard.
_ABSENT = """webfetch websearch codesearch notebookedit notebookread todoread lsp question doom_loop
askuserquestion enterplanmode exitplanmode slashcommand bashoutput killshell
powershell monitor cd"""
ASKING = Rule("bash", "*", "ask")  # As the first rule, it keeps the questions in a sandbox.


@define
class Guards:
    granted: list[Rule] = Factory(list)  # They go before the caller's own rules, which beat them.
    limits: list[tuple[Rule, ...]] = Factory(list)  # A set for each file, which can only narrow.
    by_agent: dict[str, list[Rule]] = Factory(dict)  # Limits for the agent of that name alone.
    hooks: list[CommandHook] = Factory(list)
    hooks_off: bool = False  # It spares those of the organisation.
    plugins: dict[str, "SettingsFile"] = Factory(dict)  # Each with the file that enables it.
    env: dict[str, str] = Factory(dict)
    servers_off: set[str] = Factory(set)
    wants_sandbox: list[Path] = Factory(list)
    sandbox_asks: bool = False  # Unless the user wants it too, commands ask even there.


@define
class SettingsFile:
    path: Path
    project: Path  # The folder that its relative paths start from.
    workspace: Path
    agreed: Callable[[object], bool] | None  # None for the user's own file, which needs no trust.
    guards: Guards
    findings: Findings
    managed: bool = False  # It is an organisation's.
    _limits: list[Rule] = Factory(list)
    _untrusted: list[str] = Factory(list)

    def table(self, within: Path | None = None) -> dict[str, Any]:
        """What the file holds. A link may not lead out of `within`."""
        table = read_json(self.path, self.findings.warn, within=within, lost=self.findings.refuse)
        if not isinstance(table, dict):
            self.refuse("not read: it must be a JSON object")
        return table if isinstance(table, dict) else {}

    def warn(self, text: str) -> None:
        self.findings.warn(self.path, text)

    def left_out(self, text: str) -> None:
        self.findings.left_out(self.path, text)

    def applies(self, text: str) -> None:
        self.findings.applies(self.path, text)

    def refuse(self, text: str) -> None:
        self.findings.refuse(self.path, text)

    @contextmanager
    def trying(self, what: str, report: Callable[[str], None] | None = None) -> Iterator[None]:
        """A fault in one setting costs no other. By default it is a refusal."""
        try:
            yield
        except (ValueError, re.error) as error:
            (report or self.refuse)(f"{what}: {error}")

    def may(self, shown: str, power: object, *, needed: bool = False) -> bool:
        """Whether the file is trusted to do this. No run starts without what is `needed`."""
        if self.agreed is None or self.agreed((str(self.path), power)):
            self.applies(shown)
            return True
        if needed:
            self.refuse(f"{shown} needs trust: read the file, and pass --trust to agree")
        else:
            self.left_out(f"{shown}, which needs --trust")
            self._untrusted.append(shown)
        return False

    def add(self, shown: str, rules: Iterable[Rule]) -> None:
        """Take the rules that one entry stands for. Of a file's entries, the last match wins."""
        rules = [each for rule in mended(rules, self.warn) for each in self._placed(rule)]
        # One that was pasted from a web page may have no-break spaces.
        pasted = [rule for rule in rules if "\xa0" in rule.pattern]
        rules += [evolve(rule, pattern=rule.pattern.replace("\xa0", " ")) for rule in pasted]
        if not rules:
            return
        self._limits += rules  # Here an allow can only undo this file's own limits.
        allows = rules[0].action == "allow"
        absent = rules[0].tool.lower() in _ABSENT.split()
        report = self.left_out if allows or absent else self.warn
        if absent or all(unknown_tool(rule) for rule in rules):
            report(f"{shown} names no built-in or MCP tool")
        elif all(map(idle_pattern, rules)):
            (report if allows else self.refuse)(str(idle_pattern(rules[0])))
        elif not allows:
            self.applies(shown)
        elif self.may(shown, _power(shown, rules)):
            self.guards.granted += rules

    def spare(self, shown: str, rules: Iterable[Rule]) -> None:
        """Carve paths out of the earlier restrictions, but not out of a folder or a rooted one."""
        firm = [r for r in self._limits if re.search(r"^[/~]|/\**$|^[^*?[]*$", r.pattern)]
        spared = (evolve(each, action="allow") for rule in rules for each in self._placed(rule))
        self._limits += [*spared, *dict.fromkeys(rule for rule in firm if rule.action != "allow")]
        self.applies(shown)

    def end_set(self) -> None:
        """No later rule undoes the limits so far."""
        if any(rule.action != "allow" for rule in self._limits):
            self.guards.limits.append(tuple(self._limits))
        self._limits = []

    def finish(self) -> None:
        self.end_set()
        if left := self._untrusted:
            named = "; ".join(left[-3:]) + f" and {len(left) - 3} more" * (len(left) > 3)
            self.warn(f"left out: {named}. Read the file, and pass --trust to agree")

    def _placed(self, rule: Rule) -> Iterator[Rule]:
        """A rule's path starts at the workspace, but the file may lie in a folder above that."""
        relative = rule.tool in PATH_TOOLS and not rule.pattern.startswith(("/", "~", "*", "../"))
        above = relative and self.project != self.workspace
        if above:
            top = f"/{escape(str(self.project))}" if rule.glob else self.project
            yield evolve(rule, pattern=f"{top}/{rule.pattern.removeprefix('./')}")
        if not (above and rule.action == "allow"):
            yield rule


def _power(entry: str, rules: Iterable[Rule]) -> list[tuple[str, str]]:
    """What trust in an `allow` is stored under. Changing a spelling here would withdraw it."""
    found = []
    for rule in rules:
        forms = [rule.pattern]
        if rule.tool in PATH_TOOLS:
            path = re.sub(r"^(\./|/(?=/))", "", rule.pattern)
            paths = [path, *[f"/{path}"] * bool(re.search(r"\(/(?!/)", entry))]
            forms = [form for p in paths for form in dict.fromkeys([p, p.replace("**/", "")])]
        found += [(rule.tool, form) for form in forms]
    return found


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def by_key(source: SettingsFile, table: dict[str, Any], *keys: str, closed: bool = False) -> Any:
    """The values of these keys, in any letter case. A near miss warns, and it still holds.

    In a `closed` table, any other key that holds more than a remark may be a guard.
    """
    known, found, others = {key.lower(): key for key in keys}, dict[str, Any](), []
    for written, value in table.items():
        close = get_close_matches(written[:80].lower(), known, 1, 0.9)
        if not close:
            others.append(written)
            if closed and value and not re.match(r"(?i)\W|_|comment|note|description", written):
                source.refuse(f"{written!r:.80} is not obeyed: use {', '.join(keys[:3])}")
            continue
        key = known[close[0]]
        if key in found:
            source.refuse(f"{written:.80} is not obeyed: it repeats {key}")
        elif close[0] != written.lower():
            source.warn(f"{written:.80} is not a key, so it is taken for {key}")
        found.setdefault(key, value)
    if names := ", ".join(key for key in others if key != "$schema"):
        source.left_out(f"keys that do nothing here: {names}")
    return found
