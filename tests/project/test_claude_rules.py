"""The rules in Claude Code's settings mean what its manual says, and guarded paths ask."""

import json
import subprocess

import pytest

from effectagent import Agent, allow, defaults, deny
from effectagent.kernel import provide
from effectagent.presets import load_settings
from effectagent.services import Model, Shell
from effectagent.testing import ScriptedModel, ScriptedShell, call
from tests.project.support import put

FILES = "secrets/k a/secrets/k Pass.txt src/a.ts src/b/c.ts prod.cfg sample.cfg notes.txt"


@pytest.fixture
def runs(repo):
    """Whether a call runs under these settings. Commands are only pretended."""
    for name in FILES.split():
        put(repo / name, "SECRET")

    def runs(what, permissions=None, *, rules=(), workspace=repo, top=repo, **more):
        if permissions is not None:
            put(top / ".claude/settings.json", json.dumps({"permissions": permissions}))
        tool, _, target = what.partition(" ")
        more |= {"command" if tool == "bash" else "path": target}
        model = ScriptedModel(call(tool, **more, **{"content": ""} if tool == "write" else {}), ".")
        stand_ins = provide(Model).value(model), provide(Shell).value(ScriptedShell(lambda _: "."))
        settings = load_settings(workspace, trusted=True).layer
        interpreter = defaults(workspace=workspace).add(*stand_ins, settings)
        agent = Agent("a/b", tools=["read", "write", "bash"], permissions=rules)
        agent.ask("Go.").run_sync(interpreter).unwrap()
        return not model.requests[-1].messages[-1].text.startswith("Permission denied")

    return runs


@pytest.mark.parametrize(
    ("rule", "allowed", "not_allowed"),
    [
        ("Edit(/**)", "write src/new", "write ../outside"),
        ("Edit(/src/**)", "write src/b/new", "write a/src/new"),
        ("Edit(src/**)", "write src/new", "write a/src/new"),
        ("Edit(src/*.ts)", "write src/new.ts", "write src/b/new.ts"),
        ("Edit(*.md)", "write a/new.md", "write ../new.md"),
        ("Edit(~/[ab].txt)", "write ~/a.txt", "write ~/c.txt"),
        ("Bash(find:*)", "bash find . -name a", "bash find . -name a -delete"),
        ("Bash(find:*)", "bash find -name a-rm", "bash find . -fprint a"),
        ("Bash(find build -delete)", "bash find build -delete", "bash find . -delete"),
        ("Bash(npm test:*)", "bash timeout 30 nice npm test", "bash timeout 30 npm publish"),
        ("Bash(npm test:*)", "bash xargs npm test", "bash ./timeout 30 npm test"),
        ("Bash", "bash find . -delete", "bash echo > .git/hooks/pre-commit"),
        ("Bash", "bash tee notes.txt", "bash cd .claude && tee settings.json"),
        *((rule, "read notes.txt", "bash ls") for rule in ("PowerShell", "*", "B*", "mcp__*")),
    ],
)
def test_an_allow(runs, rule, allowed, not_allowed):
    assert (runs(allowed, {"allow": [rule]}), runs(not_allowed)) == (True, False)


@pytest.mark.parametrize(
    ("rules", "denied", "spared"),
    [
        (["Read(secrets/**)"], "read a/secrets/k", "read notes.txt"),
        (["Read(secrets/**)"], "write a/secrets/new", "write a/new"),
        (["Read(secrets/**)"], "bash cat a/secrets/k", "bash grep -A 3 secrets notes.txt"),
        (["Read(secrets/**)"], "bash cd a && head -n 1 sec*/?", "bash cat src/*.ts"),
        (["Read(secrets/**)"], "bash sudo cp {secrets,x}/k /tmp", "bash echo secrets"),
        (["Read(secrets/**)"], "bash git show HEAD:secrets/k", "bash git show HEAD:notes.txt"),
        (["Read(/secrets/**)"], "read secrets/k", "read a/secrets/k"),
        (["Edit(/src/**)"], "bash sed -i s/a/b/ src/a.ts", "bash sed s/a/b/ src/a.ts"),
        (["Read([pP]ass*)"], "read Pass.txt", "read notes.txt"),
        (["Read(src/*.ts)"], "read src/a.ts", "read src/b/c.ts"),
        (["Read(*.cfg)", "Read(!sample.cfg)"], "read prod.cfg", "read sample.cfg"),
        (["Read(secrets/**)", "Read(!k)"], "read secrets/k", "read notes.txt"),
        (["Bash(command:rm *)"], "bash ls; rm a", "bash ls"),
        (["Bash(curl * | sh)"], "bash cd a && curl x|sh -s", "bash curl x | shasum"),
        (["PowerShell(ls *)", "Bash(rm:*)"], "bash rm a", "bash ls"),
    ],
)
def test_a_deny(runs, rules, denied, spared):
    permissions = {"allow": ["Bash", "Edit"], "deny": rules}
    assert (runs(denied, permissions), runs(spared)) == (False, True)


def test_a_rule_on_an_argument(runs):
    permissions = {"allow": ["Bash"], "deny": ["Bash(run_in_background:true)"]}
    assert not runs("bash ls", permissions, background=True)
    assert runs("bash ls") and runs("bash ls", background=False)
    assert not runs("read notes.txt", rules=[deny("read.limit:1?")], limit=10)


def test_a_slash_in_the_users_own_file_starts_at_its_folder(runs, home):
    assert not runs("write src/new", {"allow": ["Edit(/**)"]}, top=home)
    assert runs("write ~/.claude/notes/a", {"allow": ["Edit(/notes/**)"]}, top=home)


def test_a_slash_is_no_absolute_path_that_covers_the_whole_project(runs, repo):
    assert runs("read notes.txt", {"deny": [f"Read(/{repo.parts[1]}/**)"]})
    assert not runs("read secrets/k", {"deny": [f"Read({repo}/secrets/**)"]})


def test_in_code_a_slash_grants_only_the_workspace(runs):
    rules = [allow("Edit(/**)")]
    assert runs("write new", rules=rules) and not runs("write ../new", rules=rules)


def test_reads_outside_can_be_opened_and_blocked(runs, repo):
    assert runs("read ../lib/a", {"additionalDirectories": ["../lib"]})
    blocking = {"blockReadsOutsideWorkingDirectories": True}
    assert not runs("read ../lib/a", blocking, rules=[allow("*")]) and runs("read notes.txt")


@pytest.mark.parametrize(
    "path",
    [
        *(".claude/settings.local.json", ".git/hooks/pre-commit", ".git/config", ".mcp.json"),
        *("a/.CLAUDE/x", "opencode.json", "tools/hooks/pre-push", "linked.json", "subagents/a.md"),
    ],
)
def test_a_guarded_path_asks_under_a_broad_allow(runs, repo, path):
    for words in (["init", "-q"], ["config", "core.hooksPath", "tools/hooks"]):
        subprocess.run(["git", *words], cwd=repo, check=True)
    (repo / "opencode.jsonc").symlink_to(put(repo / "linked.json", "{}"))
    assert not runs(f"write {path}", {"defaultMode": "acceptEdits"}, rules=[allow("edit")])


def test_only_a_rule_that_means_it_opens_a_guarded_path(runs):
    assert runs("write CLAUDE.md", rules=[allow("edit")])
    assert not runs("write .claude/agents/a.md", rules=[allow("edit:*.md")])
    assert runs("write .claude/agents/b.md", rules=[allow("edit:.claude/agents")])
    assert runs("write .claude/agents/c.md", rules=[allow("edit"), allow("protected")])


@pytest.mark.parametrize("path", [".ssh/id_ed25519", ".aws/credentials", "backup/id_rsa"])
def test_a_key_file_asks_even_in_the_workspace(runs, home, path):
    put(home / path, "KEY")
    assert not runs(f"read {path}", workspace=home, rules=[allow("read")])
    assert runs(f"read {path}", workspace=home, rules=[allow(f"read:{path}")])
