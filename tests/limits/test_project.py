"""A project's files and servers, at each limit and just past it."""

import base64

import pytest
from mcp import types

from effectagent import run_sync
from effectagent.backends.agent_files import load_agents
from effectagent.backends.local import project, text
from effectagent.backends.local.front_matter import parse
from effectagent.backends.mcp.tools import to_part
from effectagent.domain import Image
from effectagent.kernel import Interpreter
from effectagent.services import Events
from tests.project.support import Heard, put


def found(folder, what):
    heard = Heard()
    work = getattr(project.LocalProject(folder), what)()
    return run_sync(work, Interpreter().provide(Events, heard)).unwrap(), heard.warnings


@pytest.mark.parametrize(
    ("name", "what", "most"),
    [("skills/a/SKILL.md", "skills", 1_000_000), ("AGENTS.md", "instructions", 256_000)],
)
def test_a_file_of_the_project_has_a_largest_size(tmp_path, name, what, most):
    put(tmp_path / name, "x" * most)
    (_,), () = found(tmp_path, what)
    put(tmp_path / name, "x" * (most + 1))
    (), (warning,) = found(tmp_path, what)
    assert "too large" in warning


def test_a_search_for_the_projects_files_stops_aloud(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_FOLDERS", 3)
    for name in "abc":
        assert not load_agents(tmp_path).warnings
        put(tmp_path / name / f"{name}.md", "---\ndescription: Helps.\n---\nHelp.")
    loaded = load_agents(tmp_path)
    assert len(loaded.agents) == 2 and "over 3 folders" in loaded.warnings[0].message


def test_front_matter_has_a_depth_and_a_size():
    def read(value):
        return parse(f"---\ntags: {value}\n---\n", lambda key: True)

    assert read("[" * 31 + "]" * 31).unwrap()  # The keys are the first level.
    assert "32 deep" in str(read("[" * 32 + "]" * 32).failure())
    assert read(f"[{'a,' * 9900}]").unwrap()
    assert "10,000 values" in str(read(f"[{'a,' * 10_001}]").failure())


def test_an_agents_name_is_cut(tmp_path):
    put(tmp_path / "a.md", f"---\nname: {'x' * 201}\ndescription: Helps.\n---\nHelp.")
    assert load_agents(tmp_path).agents[0].name == "x" * 200


def test_skills_have_a_count_and_their_descriptions_a_length(tmp_path, monkeypatch):
    monkeypatch.setattr(project, "MAX_SKILLS", 2)
    for name in "abc":
        assert found(tmp_path, "skills")[1] == []
        put(tmp_path / f"skills/{name}/SKILL.md", f"---\ndescription: {'x' * 1025}\n---\nWait.")
    skills, (warning,) = found(tmp_path, "skills")
    assert [skill.description for skill in skills] == ["x" * 1024] * 2 and "2 skills" in warning


def test_a_servers_image_has_a_largest_size():
    def part(size):
        data = base64.b64encode(b"\x89PNG\r\n\x1a\n".ljust(size // 4 * 3, b"\0")).decode()
        return to_part(types.ImageContent(data=data, mime_type="image/png"))

    assert isinstance(part(5_000_000), Image) and "left out" in part(5_000_004)
