"""The manual has the code's limits, lacks none, and has a test behind each."""

import inspect
import re
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = tomllib.loads(Path(__file__).with_name("sources.toml").read_text())
UNITS = {"KB": 1e3, "MB": 1e6, "GB": 1e9, "KiB": 1 << 10, "MiB": 1 << 20}
UNITS |= {"minutes": 60, "days": 86_400}
NUMBER = re.compile(r"\b(\d+(?:[,.]\d+)*)\b ?(\w*)")


def page(name):
    return " ".join((ROOT / "docs" / name).read_text().split())


def coded(place):
    module, name, parameter = re.fullmatch(r"(.+):(\w+)(?:\((\w+)\))?", place).groups()
    value = getattr(import_module(f"effectagent.{module}"), name)
    return inspect.signature(value).parameters[parameter].default if parameter else value


@pytest.mark.parametrize("limit", SOURCES)
def test_the_manual_gives_the_number_of_the_code(limit):
    name, words = SOURCES[limit]["says"].split(": ", 1)
    assert re.search(rf"(?<![\d,]){re.escape(words)}(?!,?\d)", page(name)), words
    [(number, unit)] = NUMBER.findall(words)
    assert float(number.replace(",", "")) * UNITS.get(unit, 1) == coded(SOURCES[limit]["value"])


def test_the_page_of_limits_has_no_unchecked_number():
    lists = page("limits.md").partition("## ")[2]
    for source in SOURCES.values():
        lists = lists.replace(source["says"].removeprefix("limits.md: "), "")
    assert NUMBER.findall(lists) == []


def test_every_limit_has_a_test():
    text = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    tests = set(re.findall(r"def (test_\w+)", text))
    assert {source["test"] for source in SOURCES.values()} - tests == set()


def test_every_public_maximum_is_in_the_manual():
    package = ROOT / "effectagent"
    found = {
        f"{'.'.join(path.relative_to(package).with_suffix('').parts)}:{name}".replace(
            ".__init__", ""
        )
        for path in package.rglob("*.py")
        for name in re.findall(r"^(MAX_\w+)[:\w ]* = ", path.read_text(), re.MULTILINE)
    }
    assert found - {source["value"] for source in SOURCES.values()} == set()
