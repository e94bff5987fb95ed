"""Finding the instruction files of a project and of its user, and what they import."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from attrs import Factory, define

from effectagent.backends.local.config import claude_folder, config_folder, opencode_folder
from effectagent.backends.local.text import Findings, markdown_files, read_text, real, shown
from effectagent.core.run.permissions import verdict
from effectagent.domain import Access, Instructions, Rule

MAX_INSTRUCTIONS = 256_000  # Bytes in a file. All of it goes into every request.
MAX_HOPS = 5  # From an instruction file to an import, as Claude Code has it.
MAX_FILES = 200

_MAIN = ("AGENTS.md", "CLAUDE.md")
_CODE = re.compile(r"^[ \t]*(`{3,}+|~{3,}+).*?(?:^[ \t]*\1|\Z)|`[^`\n]*`", re.MULTILINE | re.DOTALL)
_IMPORT = re.compile(r"(?<![^\s(*])@((?:\\ |[^\s\0])+)")
_PRIVATE = re.compile(r"\.git|\.ssh|\.env.*|.*\.env", re.IGNORECASE | re.DOTALL)


@define
class Reader:
    """One search for instructions. No file is given twice."""

    levels: Sequence[Path]  # From the repository's root down to the working folder.
    thorough: bool  # Whether to read the user's too, and all that Claude Code and opencode would.
    findings: Findings
    _found: dict[Path, Instructions] = Factory(dict)

    def at_start(self) -> tuple[Instructions, ...]:
        """The user's own, then those from the repository's root down to the working folder."""
        if self.thorough:
            self._main(config_folder(), None, str.lower)
            self._main(opencode_folder(), None, str.lower)
            self._claude(claude_folder(), None)
        for folder in self.levels:
            self._folder(folder, str.lower)
        return tuple(self._found.values())

    def for_file(self, path: Path) -> tuple[Instructions, ...]:
        """Those of the folders that lead down to `path`, and the rule files that name it."""
        here = self.levels[-1]
        for folder in reversed(path.parents):
            if here in folder.parents:
                self._folder(folder, str)  # The case must be exact: docs/agents.md is a page.
        if self.thorough and here in path.parents:
            read = Access("read", path.relative_to(here).as_posix(), "ask", "read")
            for file, text, globs in self._rule_files(here / ".claude", self.levels[0]):
                # Its `paths` are matched as the patterns of rules are.
                covering = [Rule("read", glob.lstrip("/"), "allow") for glob in globs]
                if verdict([covering], read) == "allow":
                    self._add(file, text, self.levels[0])
        return tuple(self._found.values())

    def _folder(self, folder: Path, fold: Callable[[str], str]) -> None:
        self._main(folder, root := self.levels[0], fold)
        if self.thorough:
            self._claude(folder / ".claude", root)
            for path in _named(folder, "CLAUDE.local.md", fold):
                self._add(path, self._read(path, root), root)

    def _main(self, folder: Path, within: Path | None, fold: Callable[[str], str]) -> None:
        """AGENTS.md, or else CLAUDE.md."""
        paths = [path for name in _MAIN for path in _named(folder, name, fold)]
        while paths:
            if text := self._read(first := paths.pop(0), within):
                self._add(first, text, within)
                break
        for path in paths:
            if real(path) not in self._found:
                why = f"{first.name} is read in its place; add the line @{path.name} to have both"
                self.findings.left_out(path, why)

    def _claude(self, folder: Path, within: Path | None) -> None:
        for path in _named(folder, "CLAUDE.md", str.lower):
            self._add(path, self._read(path, within), within)
        for path, text, globs in self._rule_files(folder, within):
            if not globs:
                self._add(path, text, within)
            elif within and folder.parent == self.levels[-1]:
                self.findings.applies(path, f"instructions, on reading {', '.join(globs)}")
            else:  # `read` brings nothing from outside the workspace, so they cannot wait for it.
                self._add(path, f"Only for files that match {', '.join(globs)}:\n{text}", within)

    def _rule_files(self, top: Path, within: Path | None) -> Iterator[tuple[Path, str, list[str]]]:
        """Each with its body, and the `paths` that it is for."""
        for path, _, _ in markdown_files([(top / "rules", within)], self.findings.warn):
            from effectagent.backends.local.front_matter import parse

            text = self._read(path, within)
            document = parse(text, lambda key: key.lower() == "paths").value_or(None)
            named = [f for f in document.fields if f.key.lower() == "paths"] if document else []
            globs = [glob for found in named for glob in _globs(found.value, found.words)]
            yield path, document.body if document else text, globs

    def _read(self, path: Path, within: Path | None) -> str:
        text = read_text(path, self.findings.warn, within=within, limit=MAX_INSTRUCTIONS)
        return (text or "").strip()

    def _add(self, path: Path, text: str, within: Path | None, way: Sequence[Path] = ()) -> None:
        """`way` is the imports that led here, as they were named."""
        if not text or real(path) in self._found:
            return
        if len(self._found) >= MAX_FILES:
            self.findings.warn(path, f"not read: the limit is {MAX_FILES} instruction files")
            return
        self._found[real(path)] = Instructions(shown(path), text, needs=self._reading(way))
        self.findings.applies(path, "instructions, by an import" if way else "instructions")
        for written in _IMPORT.findall(_CODE.sub(" ", text)) if self.thorough else ():
            self._import(path, written.replace("\\ ", " "), within, way)

    def _reading(self, paths: Sequence[Path]) -> tuple[Access, ...]:
        found, here, home = [], self.levels[-1], real(os.path.expanduser("~"))
        for path in (*(Path(os.path.abspath(each)) for each in paths), *map(real, paths)):
            inside = path.is_relative_to(here)
            at_home = not inside and path.is_relative_to(home)
            alias = f"~/{path.relative_to(home)}" if at_home else str(path)
            target = path.relative_to(here) if inside else path
            found.append(Access("read", target.as_posix(), family="read", alias=alias))
        return tuple(dict.fromkeys(found))

    def _import(self, source: Path, written: str, within: Path | None, way: Sequence[Path]) -> None:
        names = written, written.partition("#")[0].rstrip(".,;:!?)*\"'")
        paths = (source.parent / os.path.expanduser(name) for name in names)
        if (path := next(filter(os.path.isfile, paths), None)) is None:
            if names[1].lower().endswith(".md"):  # Anything else may be a person or a package.
                self.findings.warn(source, f"@{names[1]} is not imported: there is no such file")
            return
        target = real(path)
        if target in self._found:
            return
        if within and not target.is_relative_to(within):
            problem = "it is outside the project"
        elif any(map(_PRIVATE.fullmatch, (target.relative_to(within or target.parent)).parts)):
            problem = "it is a private file"
        elif len(way) >= MAX_HOPS:
            problem = f"imports may nest only {MAX_HOPS} deep"
        else:
            self._add(target, self._read(target, within), within, (*way, path))
            return
        self.findings.warn(source, f"@{names[1]} is not imported: {problem}")


def _named(folder: Path, name: str, fold: Callable[[str], str]) -> list[Path]:
    try:
        return [folder / each for each in sorted(os.listdir(folder)) if fold(each) == fold(name)]
    except OSError:
        return []


def _globs(value: object, written: str) -> list[str]:
    """From a list, or from text with commas. People seldom quote `**/*.ts` as YAML demands."""
    listed = map(str, value) if isinstance(value, list) else [written.strip("[]")]
    parts = (part for text in listed for part in re.findall(r"(?:\{[^{}]*\}|[^,\n])+", text))
    return [glob for part in parts if (glob := part.strip().removeprefix("- ").strip("\"' "))]
