import os
import sys

import pytest

from effectagent.backends.local.project import LocalProject
from effectagent.backends.runtimes.live import run_sync
from effectagent.backends.runtimes.simulation import run_pure
from effectagent.domain import Environment
from effectagent.kernel import Interpreter, attempt
from effectagent.services import Events
from tests.project.support import SAVED, Heard, put


@pytest.fixture
def heard():
    return Heard()


@pytest.fixture
def ask(heard):
    return lambda effect: run_sync(effect, Interpreter().provide(Events, heard)).unwrap()


def texts(instructions):
    return [found.text for found in instructions]


def skill(name, description="Proves dough.", body="Wait."):
    return f"---\nname: {name}\ndescription: {description}\n---\n{body}\n"


def test_the_environment_knows_a_repository_from_below_its_root(repo, tmp_path, ask):
    found = ask(LocalProject(repo / "src").environment())
    assert found == Environment(str(repo / "src"), True, sys.platform)
    assert not ask(LocalProject(tmp_path).environment()).git


def test_instructions_go_from_the_user_down_to_the_folder(repo, user, ask):
    put(user / "AGENTS.md", "user")
    put(repo.parent / "AGENTS.md", "beyond the root")
    put(repo / "AGENTS.md", "root")
    put(repo / "CLAUDE.md", "hidden by AGENTS.md")
    put(repo / "a" / "AGENTS.md", " \n")
    put(repo / "a" / "CLAUDE.md", "a")
    put(repo / "a" / "b" / "Agents.md", "b")
    put(repo / "a" / "b" / "c" / "AGENTS.md", "c")
    put(repo / "a" / "b" / "c" / "d" / "CLAUDE.md", "d")
    put(repo / "a" / "b" / "docs" / "agents.md", "a page")
    project = LocalProject(repo / "a" / "b", thorough=True)
    assert texts(ask(project.instructions())) == ["user", "root", "a", "b"]
    assert texts(ask(project.instructions_for("c/d/e/x.py"))) == ["c", "d"]
    assert texts(ask(project.instructions_for(str(repo / "a/b/c/x.py")))) == ["c"]
    for path in ("x.py", "../x.py", "docs/x.md", "c/../../x", "\0"):
        assert ask(project.instructions_for(path)) == ()


def test_without_discovery_nothing_is_read(repo):
    put(repo / "AGENTS.md", "root")
    put(repo / "a" / "AGENTS.md", "a")
    put(repo / "skills" / "a" / "SKILL.md", skill("a"))
    project = LocalProject(repo, discover=False)
    for effect in (project.instructions(), project.instructions_for("a/x"), project.skills()):
        assert run_pure(effect).unwrap() == ()


def test_links_bring_in_nothing_private(repo, user, ask, heard):
    outside = put(repo.parent / "private" / "SKILL.md", skill("SECRET"))
    (repo / "AGENTS.md").symlink_to(outside)
    (repo / "CLAUDE.md").symlink_to(put(repo / "docs" / "rules.md", "rules"))
    (repo / "docs" / "AGENTS.md").symlink_to(put(repo / ".git" / "config", "SECRET"))
    (repo / "skills").symlink_to(outside.parent)
    (repo / "out").symlink_to(put(outside.parent / "AGENTS.md", "SECRET").parent)
    user.mkdir(parents=True)
    (user / "AGENTS.md").symlink_to(put(repo.parent / "dotfiles" / "mine.md", "mine"))
    project = LocalProject(repo, thorough=True)
    assert texts(ask(project.instructions())) == ["mine", "rules"]
    assert ask(project.instructions_for("docs/x")) == ask(project.instructions_for("out/x")) == ()
    assert ask(project.skills()) == ()
    assert ["link" in warning for warning in heard.warnings] == [True] * 3


def test_trouble_is_one_warning_and_no_failure(repo, ask, heard):
    put(repo / "AGENTS.md", "x" * 300_000)
    os.mkfifo(repo / "CLAUDE.md")
    put(repo / "skills" / "a" / "SKILL.md", "---\nname: torn")
    put(repo / "skills" / "b" / "SKILL.md", skill("b"))
    project = LocalProject(repo)
    for _ in range(2):
        assert ask(project.instructions()) == ()
        assert [found.name for found in ask(project.skills())] == ["b"]
    large, pipe, torn = heard.warnings
    assert "256 KB" in large
    assert "regular file" in pipe
    assert "never ends" in torn


def test_skills_are_found_in_every_place_and_the_nearest_wins(repo, user, ask, heard):
    put(repo / "skills" / "group" / "x" / "SKILL.md", skill("rye", "Cues: a, b", "Sour it."))
    put(repo / "skills" / "group" / "x" / "examples" / "SKILL.md", skill("inner"))
    put(repo / ".agents" / "skills" / "bare" / "skill.md", "# Bare loaf\n\nGo.")
    put(repo / ".claude" / "skills" / "y" / "SKILL.md", skill("rye", "Copy", "Sour it."))
    put(repo / ".claude" / "skills" / "z" / "SKILL.md", "---\ndisable-model-invocation: true\n---")
    put(user / "skills" / "rye" / "SKILL.md", skill("rye"))
    put(user / "skills" / "long" / "SKILL.md", skill("long", "|\n  a\n  " + "b" * 2000))
    project = LocalProject(repo, thorough=True)
    assert [(found.name, found.description) for found in ask(project.skills())] == [
        ("bare", "Bare loaf"),
        ("long", "a " + "b" * 1022),
        ("rye", "Cues: a, b"),
    ]
    body = ask(project.skill("rye"))
    assert body.startswith("Sour it.\n")
    assert body.endswith(str(repo / "skills" / "group" / "x"))
    (clash,) = heard.warnings
    assert clash.startswith(str(user))
    assert "bare, long, rye" in str(ask(attempt(project.skill("../rye"))).failure())


@pytest.mark.parametrize("way", SAVED)
def test_files_saved_another_way_read_the_same(repo, ask, heard, way):
    put(repo / "AGENTS.md", SAVED[way]("Knead.\nPâté.\n"))
    put(repo / "skills" / "x" / "SKILL.md", SAVED[way](skill("pâté")))
    assert texts(ask(LocalProject(repo).instructions())) == ["Knead.\nPâté."]
    (found,) = ask(LocalProject(repo).skills())
    assert (found.name, found.description, heard.warnings) == ("pâté", "Proves dough.", [])


def test_a_pause_shows_the_whole_command_line_by_line(run):
    command = f"echo {'a' * 600} #\nrm x"
    ran = run(("bash", {"command": command}), flags=["--on-ask", "pause"])
    assert ran.code == 3 and command in ran.errors


def test_the_sandboxs_stand_in_for_a_file_of_servers_gives_no_warning(run, repo):
    (repo / ".mcp.json").mkdir()
    assert run().warnings == []
