"""Finding and reading the small text files that people write: settings, agents, instructions.

Nothing here raises. Trouble goes to a `warn` function, with the file that it concerns.
"""

import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

from attrs import Factory, define, field, frozen

from effectagent.backends.local.decoding import decode, is_unicode
from effectagent.domain.messages import clean

Warn: TypeAlias = Callable[[Path, str], None]
Place: TypeAlias = tuple[Path, Path | None]  # A path, and the repository that it came with.

MAX_BYTES = 1_000_000
MAX_FOLDERS = 20_000
_PAGE = re.compile(r"(?is)(?!\.|~\$).+\.md")
_JUNK = {".git", ".venv", "__MACOSX", "__pycache__", "node_modules"}
# JSON as editors allow it, with comments and trailing commas.
# Strings match too, so that nothing in one changes.
_NOT_JSON = re.compile(
    r'("(?:[^"\\\n]|\\.)*+"?)|//[^\n]*|/\*.*?(?:\*/|\Z)|,(?=\s*+[}\]])|\xa0', re.DOTALL
)


def shown(path: Path | str) -> str:
    return clean(str(path))


@frozen
class Finding:
    """A `refusal` stops every run, and a `warning` is shown. What is `left out` is no guard."""

    status: Literal["applies", "left out", "warning", "refusal"]
    file: str = field(converter=shown)
    text: str = field(converter=clean)

    def __str__(self) -> str:
        return f"{self.file}: {self.text}"


@define
class Findings:
    """What became of each thing, so none is dropped in silence. Each method can be a `Warn`."""

    found: list[Finding] = Factory(list)

    def applies(self, path: Path, text: str) -> None:
        self.found.append(Finding("applies", path, text))

    def left_out(self, path: Path, text: str) -> None:
        self.found.append(Finding("left out", path, text))

    def warn(self, path: Path, text: str) -> None:
        self.found.append(Finding("warning", path, text))

    def refuse(self, path: Path, text: str) -> None:
        self.found.append(Finding("refusal", path, text))

    @property
    def refusals(self) -> list[str]:
        return list(dict.fromkeys(str(each) for each in self.found if each.status == "refusal"))

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(str(each) for each in self.found if each.status == "warning"))


def read_text(
    path: Path, warn: Warn, *, within: Path | None = None, limit: int = MAX_BYTES
) -> str | None:
    """The file's text with `\\n` line ends, or None after a warning.

    `within` is the repository that the file came with, which a link may not lead out of.
    """
    try:
        if within is not None and not _is_public(path, within):
            raise ValueError("it is a link to a private file, or to one outside the project")
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
            raise ValueError("it is not a regular file")
        with path.open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            size = f"{limit // 10**6} MB" if limit >= 10**6 else f"{limit // 1000} KB"
            raise ValueError(f"it is too large, over the limit of {size}")
        found = decode(data)
        text = found.text.lstrip("\ufeff").rstrip("\0\x1a") if found else ""
        if found is None or "\0" in text:
            raise ValueError("it is binary, not text")
    except (OSError, ValueError) as error:
        warn(path, f"not read: {getattr(error, 'strerror', None) or error}")
        return None
    if not is_unicode(found.encoding):
        warn(path, f"read as {found.encoding}, so some letters may be wrong; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _is_public(path: Path, root: Path) -> bool:
    target = real(path)
    return target == path or (
        target.is_relative_to(root)
        and not any(p == ".git" or p.startswith(".env") for p in target.relative_to(root).parts)
    )


def real(path: str | os.PathLike[str]) -> Path:
    """Absolute, with links followed. Unlike `Path.resolve`, it takes a loop of them."""
    return Path(os.path.realpath(path))


def lineage(folder: Path) -> list[Path]:
    """The folders from the repository's root down to `folder`. Outside a repository, it alone."""
    chain = [folder, *folder.parents]
    return chain[next((n for n, up in enumerate(chain) if os.path.lexists(up / ".git")), 0) :: -1]


def walk(top: Path, warn: Warn, *, within: Path | None = None) -> Iterator[list[Path]]:
    """The files of each folder under `top`, in order. Clear a list to skip what is below it."""
    pending, seen = [top], set()
    while pending:
        folder = pending.pop()
        if (target := real(folder)) in seen:
            continue
        seen.add(target)
        if len(seen) > MAX_FOLDERS:
            warn(top, f"not read to the end: it has over {MAX_FOLDERS:,} folders")
            return
        if within is not None and not _is_public(folder, within):
            warn(folder, "not read: it is a link to a folder outside the project")
            continue
        try:
            paths = sorted(folder / name for name in os.listdir(folder) if name not in _JUNK)
        except OSError as error:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                warn(folder, f"not read: {error.strerror}")
            continue
        folders = dict.fromkeys(filter(os.path.isdir, paths))
        if files := [path for path in paths if path not in folders]:
            yield files
            if not files:
                continue
        pending += reversed(folders)


def places(folder: Path, names: Sequence[str], own: Iterable[Path]) -> list[Place]:
    """Where to look, the nearest first and the user's `own` last."""
    levels = lineage(folder)
    theirs = [(up / name, levels[0]) for up in reversed(levels) for name in names]
    return [*theirs, *((top, None) for top in own)]


def markdown_files(tops: Iterable[Place], warn: Warn) -> Iterator[tuple[Path, Path, Path | None]]:
    """Each file in these `places`, with its place. A hidden one counts only if it is named."""
    seen = set()  # People link one tool's folder to another's.
    for top, within in (each for each in tops if os.path.lexists(each[0])):
        below = (path for files in walk(top, warn, within=within) for path in files)
        pages = (path for path in below if _PAGE.fullmatch(path.name))
        for path in pages if within or os.path.isdir(top) else [top]:
            if real(path) not in seen:
                seen.add(real(path))
                yield path, top, within


def read_json(
    path: Path,
    warn: Warn,
    *,
    within: Path | None = None,
    lost: Warn | None = None,
    limit: int = MAX_BYTES,
) -> Any:
    """The file's value. A missing or empty file gives `{}`, and so does a bad one, with a warning.

    `lost` is told in place of `warn` when the file, or more than a remark in it, is not read.
    """
    if not os.path.lexists(path) or os.path.isdir(path):  # The sandbox holds names with folders.
        return {}
    lost, problems = lost or warn, list[str]()

    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and (first := found.pop(key)) != value:
                is_remark = isinstance(first, str) and first.lower() not in ("ask", "deny", "plan")
                report = warn if is_remark else lost
                report(path, f"{key!r:.60} is given twice, and only the last counts")
            found[key] = value
        return found

    read = read_text(path, lambda _, problem: problems.append(problem), within=within, limit=limit)
    for problem in problems:
        (lost if read is None else warn)(path, problem)
    plain = text = read or ""
    for _ in range(2):  # A comma shows as trailing only once the comment after it has gone.
        plain = _NOT_JSON.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), plain)
    try:
        return json.loads(plain, object_pairs_hook=table) if plain.strip() else {}
    except (ValueError, RecursionError) as error:
        hint = "; use straight quotes" if set(text) & set("“”") else ""
        lost(path, f"not read: it is not valid JSON: {error}{hint}")
        return {}
