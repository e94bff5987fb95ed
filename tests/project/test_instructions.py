from pathlib import Path

import pytest

from effectagent.backends.local.instructions import MAX_FILES, MAX_HOPS, Reader
from effectagent.backends.local.project import LocalProject
from effectagent.backends.local.text import Findings
from tests.project.support import SAVED, put


def read(*levels, thorough=True, file=None):
    reader = Reader(levels, thorough, Findings())
    found = reader.for_file(file) if file else reader.at_start()
    return [each.text for each in found], reader.findings.warnings


def test_every_place_is_read_in_order_but_only_on_request(repo, home, user):
    paths = [
        user / "AGENTS.md",
        user.parent / "opencode/AGENTS.md",
        home / ".claude/CLAUDE.md",
        home / ".claude/rules/mine.md",
        repo / "CLAUDE.md",
        repo / ".claude/CLAUDE.md",
        repo / ".claude/rules/deep/style.md",
        repo / "claude.local.md",
    ]
    for number, path in enumerate(paths):
        put(path, str(number))
    assert read(repo) == (list("01234567"), [])
    assert read(repo, thorough=False) == (["4"], [])


@pytest.mark.parametrize("way", SAVED)
def test_imports_are_followed_once_and_code_is_left_alone(repo, way):
    text = "See @docs/a.md, (@b\\ c.txt) and `@no.md`.\n```\n@no.md\n```\nme@no.md @types/node\n"
    put(repo / "CLAUDE.md", SAVED[way](text))
    put(repo / "docs/a.md", SAVED[way]("é @../CLAUDE.md @more.md#top\n"))
    put(repo / "docs/more.md", "More.")
    put(repo / "b c.txt", "Spaced.")
    put(repo / "no.md", "No.")
    assert read(repo) == ([text.strip(), "é @../CLAUDE.md @more.md#top", "More.", "Spaced."], [])


@pytest.mark.parametrize(
    "name",
    [".env", "sub/.ENV.local", "prod.env", ".git/config", "../out.md", "~/out.md", "link.md"],
)
def test_an_import_reaches_no_secret_and_nothing_outside(repo, name):
    target = Path(name).expanduser() if "~" in name else repo / name
    if name == "link.md":
        target.symlink_to(put(repo / ".env", "SECRET"))
    else:
        put(target, "SECRET")
    put(repo / "AGENTS.md", f"@{name}")
    found, (warning,) = read(repo)
    assert found == [f"@{name}"] and f"@{name} is not imported" in warning


def test_the_users_own_file_may_import_from_anywhere_but_a_secret(repo, home):
    put(home / ".claude/CLAUDE.md", "@~/notes.md @~/.env @gone.md")
    put(home / "notes.md", "Notes.")
    put(home / ".env", "SECRET")
    found, warnings = read(repo)
    assert found[1:] == ["Notes."]
    assert [each.rpartition(": ")[2] for each in warnings] == [
        "it is a private file",
        "there is no such file",
    ]


def test_imports_stop_at_their_limits_aloud(repo):
    for number in range(MAX_FILES):
        put(repo / f"{number}.md", f"@{number + 1}.md")
        put(repo / f"leaf{number}.md", "Leaf.")
    put(repo / "AGENTS.md", "@0.md")
    found, (warning,) = read(repo)
    assert len(found) == MAX_HOPS + 1 and "nest" in warning
    put(repo / "AGENTS.md", " ".join(f"@leaf{number}.md" for number in range(MAX_FILES)))
    found, (warning,) = read(repo)
    assert len(found) == MAX_FILES and "limit" in warning


@pytest.mark.parametrize(
    "paths",
    [
        '\n  - "src/**/*.{ts,tsx}"',
        " src/**/*.{ts,tsx}, lib/*",
        "\n  - **/*.ts\n  - x",
        " [**/*.ts]",
    ],
)
def test_a_rule_for_some_paths_waits_for_one_of_them(repo, paths):
    put(repo / ".claude/rules/ts.md", f"---\npaths:{paths}\n---\nNo any.")
    assert read(repo) == ([], [])
    assert read(repo, file=repo / "src/a.ts") == (["No any."], [])
    assert read(repo, file=repo / "src/a.py") == ([], [])
    (text,), _ = read(repo, repo / "src")
    assert text.startswith("Only for files that match") and text.endswith("No any.")


def test_the_users_skills_of_other_products_are_read_only_on_request(repo, home):
    put(home / ".claude/skills/bake/SKILL.md", "Bake.")
    for thorough, expected in ((True, ["the skill bake"]), (False, [])):
        LocalProject(repo, thorough=thorough).survey(findings := Findings())
        assert [each.text for each in findings.found] == expected
