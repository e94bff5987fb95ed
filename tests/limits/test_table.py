"""docs/limits.md has the code's numbers, lacks none, and has a test behind each."""

import inspect
import re
import tomllib
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = tomllib.loads(Path(__file__).with_name("sources.toml").read_text())
ROWS = re.findall(
    r"^\| ([^|]+) \| (\d[^|]*) \|", (ROOT / "docs/limits.md").read_text(), re.MULTILINE
)
UNITS = {"KB": 1e3, "MB": 1e6, "GB": 1e9, "KiB": 1 << 10, "MiB": 1 << 20}
UNITS |= dict.fromkeys(["", "s", "bytes", "characters", "tokens"], 1)


def documented(limit):
    number, _, unit = limit.partition(" ")
    return float(number.replace(",", "")) * UNITS[unit]


def coded(place):
    module, name, parameter = re.fullmatch(r"(.+):(\w+)(?:\((\w+)\))?", place).groups()
    value = getattr(import_module(f"effectagent.{module}"), name)
    return inspect.signature(value).parameters[parameter].default if parameter else value


def test_the_table_has_the_numbers_of_the_code():
    assert sorted((what, documented(limit)) for what, limit in ROWS) == sorted(
        (what, coded(source["value"])) for what, source in SOURCES.items()
    )


def test_every_limit_has_a_test():
    text = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    tests = set(re.findall(r"def (test_\w+)", text))
    assert {source["test"] for source in SOURCES.values()} - tests == set()


def test_every_public_maximum_has_a_row():
    package = ROOT / "effectagent"
    found = {
        f"{'.'.join(path.relative_to(package).with_suffix('').parts)}:{name}".replace(
            ".__init__", ""
        )
        for path in package.rglob("*.py")
        for name in re.findall(r"^(MAX_\w+)[:\w ]* = ", path.read_text(), re.MULTILINE)
    }
    assert found - {source["value"] for source in SOURCES.values()} == set()
