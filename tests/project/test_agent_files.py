import os
import re
from pathlib import Path

import pytest

from effectagent.backends.agent_files import discover_agents, load_agents
from effectagent.domain import CompactionConfig, Custom, Disabled, Inherit
from tests.project.support import SAVED, put

SAMPLES = sorted((Path(__file__).parent / "agent_samples").glob("*.md"))


@pytest.fixture
def load(tmp_path):
    """Gives the agent of a file's text, if it has one, and the warnings."""

    def load(text, name="baker.md"):
        loaded = load_agents(put(tmp_path / name, text))
        return next(iter(loaded.agents), None), loaded.warnings

    return load


def file(header, body="Bake."):
    return f"---\n{header}\n---\n{body}\n"


def test_every_key_is_read(load):
    agent, warnings = load(
        file(
            "name: Head baker/night\ndescription: >\n  Plans\n  loaves.\nmode: Subagent\n"
            "model: [inherit, sonnet, 'GPT-5 (copilot)']\nskills: rye, spelt\nmaxTurns: 8\n"
            "temperature: 1\ntop_p: 0.5\nhidden: yes\ncontextWindow: 8192\n"
            "url: https://bakery.example/a2a\nheaders: {Authorization: 'Bearer ${KEY}'}",
            "\n    code {x} ${HOME}\n\n---\n",
        )
    )
    assert warnings == ()
    assert (agent.name, agent.description) == ("Head baker/night", "Plans loaves.")
    assert agent.prompt == "    code {x} ${HOME}\n\n---"
    assert (agent.mode, agent.models) == ("subagent", ("sonnet", "GPT-5 (copilot)"))
    assert (agent.skills, agent.max_steps, agent.hidden) == (("rye", "spelt"), 8, True)
    assert (agent.temperature, agent.top_p, agent.context_window) == (1, 0.5, 8192)
    assert agent.headers == {"Authorization": "Bearer ${KEY}"}


TYPED = {
    "tabs": lambda text: re.sub(r"(?m)^  ", "\t", text),
    "tab after colon": lambda text: re.sub(r"(?m)^(tools|compaction|  \w+): ", "\\1:\t", text),
    "hard spaces": lambda text: re.sub(r"(?m)^  ", "\xa0\xa0", text),
    "no space after colon": lambda text: re.sub(r"(?m)^(tools|compaction): ", r"\1:", text),
    "spaces after fences": lambda text: re.sub(r"(?m)^---$", "---  ", text, count=2),
    "dashes": lambda text: re.sub(r"(?m)^---$", "—", text, count=2),
    "capitals": lambda text: re.sub(
        r"(?m)^(description|tools|compaction|color)", lambda found: found[0].title(), text
    ),
    "comment above": lambda text: f"<!-- SPDX\n---\n-->\n{text}",
    "code fence": lambda text: f"````chatagent\n{text}````\n",
    "curly quotes": lambda text: text.replace('["Read"]', "[“Read”]").replace(": Off", ": “Off”"),
}


@pytest.mark.parametrize("way", [*SAVED, *TYPED])
def test_a_file_saved_another_way_gives_the_same(load, way):
    for sample in SAMPLES:
        text = sample.read_text("utf-8-sig")
        if way in TYPED and not text.startswith("---"):
            continue
        clean, expected = load(text)
        agent, warnings = load((SAVED | TYPED)[way](text))
        assert agent == clean, sample.name
        assert [w.key.lower() for w in warnings] == [w.key.lower() for w in expected], sample.name


def test_curly_quotes_round_text_are_quotes(load):
    agent, warnings = load(
        file("description: “Cues: rye”\ncompaction:\n  summaryPrompt: “Do this: {messages}”")
    )
    assert warnings == ()
    assert agent.description == "Cues: rye"
    assert agent.compaction == Custom(CompactionConfig(summary_prompt="Do this: {messages}"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (file("description: pâté\ncompaction: false").encode("cp1252"), "UTF-8"),
        ("# Baker\n\n" + file("description: pâté\ncompaction: false"), "above"),
        ("description: pâté\ncompaction: false\n---\nBake.", "opening"),
    ],
)
def test_an_odd_file_is_read_with_a_warning(load, content, cause):
    agent, (warning,) = load(content)
    assert (agent.description, agent.compaction) == ("pâté", Disabled())
    assert cause in warning.message


@pytest.mark.parametrize(
    "text",
    [
        "# Baker\n\n---\n\nRole: bakes\n\n---\n\n```\n---\ntools: []\n---\n```",
        "Name: Baker\n\nBake.\n\n---\n\nWell.",
        "# Baker\n---\nversion: 2\n\nBake.",
    ],
)
def test_a_rule_in_a_bare_file_is_not_a_fence(load, text):
    agent, warnings = load(text)
    assert (agent.prompt, agent.tools, warnings) == (text, None, ())


@pytest.mark.parametrize(
    ("written", "description"),
    [
        ("[Say what it does]", "[Say what it does]"),
        ('"Rye" or "spelt"', '"Rye" or "spelt"'),
        ("!important bakes", "!important bakes"),
        ("*Bold* baker", "*Bold* baker"),
        ("Bakes\nuser: a\nuser: b", "Bakes\nuser: a\nuser: b"),
        ("Cues: a\nTools: an oven\nname: again", "Cues: a\nTools: an oven\nname: again"),
        ('"\\ud83c\\udf5e \\ud83c"', "🍞 \ufffd"),
        ("2024-13-45", "2024-13-45"),
    ],
)
def test_a_description_is_kept_as_written(load, written, description):
    agent, warnings = load(file(f"name: 007\ndescription: {written}\ncolor: red\ntools: Read"))
    assert (agent.name, agent.description) == ("007", description)
    assert (agent.tools, warnings) == (("read",), ())


def test_other_tools_keys_pass_in_silence(load):
    header = (
        "description: x\ncolor: '#fff'\ntop_k: 4\nmaxTokens: 9\ntoolsets: [a]\nmission: bake\n"
        "description_zh: 面包\npermissionMode: default\nmode: agent\nargument-hint: [a] [b]\n"
        "workspace:\n  mode: isolated\nmcp-servers:\n  db:\n    tools: ['*']\nrole: baker"
    )
    agent, warnings = load(file(header))
    assert (agent.tools, agent.mode, warnings) == (None, "all", ())


@pytest.mark.parametrize(
    ("header", "line", "key", "says"),
    [
        ("compaction:\n  model: a/b\n  reserve: 2", 5, "compaction.reserve", "mean reserved?"),
        ("compaction:\n  keep_tokens_ratio: .nan", 4, "compaction.keep_tokens_ratio", "over 0"),
        ("compaction:\n  keepTokens:", 4, "compaction.keepTokens", "no value"),
        ("compaction: {reserved: 1, reserved: 2}", 3, "compaction", "twice"),
        ("compaction: {keepTokens: 1, keep_tokens: 1}", 3, "compaction.keep_tokens", "repeats"),
        ("compaction: {reserved: 1", 3, "compaction", "not valid YAML"),
        ("compaction: false\ncompaction: true", 3, "compaction", "again on line 4"),
        ("compaction: !!python/object:os.system x", 3, "compaction", "tag"),
        ("compaction: [0x" + "f" * 5000 + "]", 3, "compaction", "true, false or a mapping"),
        ("compaction:\ntriggerTokens: 5", 4, "triggerTokens", "indent"),
        ("  compaction: false", 3, "compaction", "start its line"),
        ("modle: sonnet", 3, "modle", "did you mean model?"),
        ("mode: subagnet", 3, "mode", "did you mean subagent?"),
        ("steps: many", 3, "steps", "whole number"),
        ("temperature: 9", 3, "temperature", "0 to 2"),
        ("headers: {Key: [sk-secret]}", 3, "headers.Key", "one line of text"),
    ],
)
def test_a_bad_value_costs_only_its_key(load, header, line, key, says):
    agent, (warning,) = load(file(f"description: Bakes.\n{header}\ntools: Read"))
    assert (warning.line, warning.key) == (line, key)
    assert says in warning.message
    assert str(warning).startswith(f"{agent.path}:{line}: {key}: ")
    assert "sk-secret" not in str(warning)
    assert (agent.compaction, agent.tools, agent.prompt) == (Inherit(), ("read",), "Bake.")


def _laughs():
    rows = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    return file("\n".join(["a0: &a0 [ha]", *rows]))


REFUSED = {
    "1 MB": file("name: x", "x" * 1_000_001),
    "nests": file("a: " + "[" * 100_000),
    "nests more": file("description: a: b\ntools:\n" + "- " * 1000),
    "alias inside": file("tools: &a [*a]"),
    "aliases": _laughs(),
    "10,000 values": file("tags: [" + "a," * 200_000 + "]"),
    "never ends": "---\ntools: []\nBake.",
    "binary": b"\x89PNG\r\n\0\0\0\rIHDR\0\0",
    "empty": "\n",
    "not loaded": file("url: ftp://user:sk-secret@host"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refused_file_is_named_and_stops_no_other(tmp_path, cause):
    bad = put(tmp_path / "a.md", REFUSED[cause])
    put(tmp_path / "b.md", file("description: Fine."))
    loaded = load_agents(tmp_path)
    assert [agent.name for agent in loaded.agents] == ["b"]
    (warning,) = loaded.warnings
    assert warning.file == str(bad)
    assert cause in warning.message
    assert "sk-secret" not in warning.message


def test_aliases_within_bounds_work(load):
    agent, warnings = load(file("x: &x {reserved: 5}\ncompaction: {<<: *x, keepTokens: 7}"))
    assert agent.compaction == Custom(CompactionConfig(reserved=5, keep_tokens=7))
    assert warnings == ()


def test_pipes_loops_and_missing_paths_only_warn(tmp_path):
    os.mkfifo(tmp_path / "pipe.md")
    (tmp_path / "self.md").symlink_to("self.md")
    (tmp_path / "round").symlink_to(".")
    put(tmp_path / "ok.md", "Bake.")
    loaded = load_agents(tmp_path, tmp_path / "gone", "nul\0")
    assert [agent.name for agent in loaded.agents] == ["ok"]
    assert {Path(w.file).name for w in loaded.warnings} == {"gone", "nul\0", "pipe.md", "self.md"}


def test_names_come_from_files_and_readmes_are_not_agents(tmp_path):
    for name in ("README.md", "readme.zh-CN.md", "._a.md", "notes.txt", "A.agent.md", "x/B.MD"):
        put(tmp_path / name, "Bake.")
    put(tmp_path / "readme-writer.md", "Write.")
    assert [agent.name for agent in load_agents(tmp_path).agents] == ["A", "readme-writer", "B"]


def test_every_standard_folder_is_read_from_a_subfolder(repo, user):
    folders = ("subagents", ".agents/agents", ".claude/agents", ".opencode/agent")
    folders += (".opencode/agents", ".github/agents")
    for number, folder in enumerate(folders):
        put(repo / folder / "deep" / f"{number}.md", "Bake.")
    put(repo / "src" / "subagents" / "near.md", "Bake.")
    put(user / "agents" / "mine.md", "Bake.")
    put(repo.parent / "subagents" / "beyond.md", "Bake.")
    found = discover_agents(repo / "src")
    assert [agent.name for agent in found.agents] == ["near", *"012345", "mine"]
    assert [agent.trusted for agent in found.agents] == [False] * 7 + [True]
    assert all(agent.trusted for agent in discover_agents(repo, trusted=True).agents)
    assert found.warnings == ()


def test_the_project_beats_the_user_and_nothing_beats_general_purpose(repo, user):
    ours = put(repo / "subagents" / "baker.md", "Project.")
    mine = put(user / "agents" / "baker.md", "User.")
    general = put(repo / "subagents" / "x.md", file("name: general-purpose"))
    found = discover_agents(repo)
    assert [a.prompt for a in found.agents if a.name == "baker"] == ["Project.", "User."]
    built_in, clash = found.warnings
    assert (built_in.file, clash.file) == (str(general), str(mine))
    assert "built in" in built_in.message
    assert str(ours) in clash.message


def test_links_are_followed_only_inside_the_repository(repo):
    own = put(repo / ".agents" / "agents" / "baker.md", "Bake.")
    (repo / ".claude").mkdir()
    (repo / ".claude" / "agents").symlink_to(own.parent)
    (own.parent / "leak.md").symlink_to(put(repo.parent / "private" / "notes.md", "SECRET"))
    (own.parent / "env.md").symlink_to(put(repo / ".env", "SECRET"))
    (repo / "subagents").symlink_to(repo.parent / "private")
    found = discover_agents(repo)
    assert [agent.prompt for agent in found.agents] == ["Bake."]
    assert {Path(w.file).name for w in found.warnings} == {"subagents", "env.md", "leak.md"}
