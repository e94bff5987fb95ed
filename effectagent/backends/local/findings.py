"""What became of each thing in people's files, so that nothing is dropped in silence."""

from pathlib import Path
from typing import Literal, TypeAlias

from attrs import Factory, define, field, frozen

from effectagent.domain.messages import clean

Status: TypeAlias = Literal["applies", "left out", "warning", "refusal"]


def _shown(path: Path | str) -> str:
    return clean(str(path))


@frozen
class Finding:
    """A `refusal` stops every run, and a `warning` is shown. What is `left out` is no guard."""

    status: Status
    file: str = field(converter=_shown)
    text: str = field(converter=clean)

    def __str__(self) -> str:
        return f"{self.file}: {self.text}"


@define
class Findings:
    """Collects them. Each method can stand as a reader's `warn` function."""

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
