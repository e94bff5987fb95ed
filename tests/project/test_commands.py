import pytest

from effectagent import run_pure
from effectagent.backends.local.commands import MAX_COMMANDS, called, discover_commands, fill, find
from effectagent.kernel import Interpreter
from tests.project.support import SAVED, put

FIX = "---\ndescription: Fixes an issue.\nargument-hint: [number]\n---\nFix issue $ARGUMENTS, é.\n"


def discover(folder):
    warnings = []
    return discover_commands(folder, lambda _, problem: warnings.append(problem)), warnings


@pytest.mark.parametrize("way", SAVED)
def test_a_command_is_read_however_it_was_saved(repo, way):
    put(repo / ".claude/commands/fix.md", SAVED[way](FIX))
    found, warnings = discover(repo)
    assert (found["fix"].description, found["fix"].hint) == ("Fixes an issue.", "[number]")
    assert run_pure(found["fix"].expand("12"), Interpreter()).unwrap() == "Fix issue 12, é."
    assert warnings == []


@pytest.mark.parametrize(
    ("template", "arguments", "prompt"),
    [
        ("Fix $ARGUMENTS.", "12  now", "Fix 12  now."),
        ("Fix $ARGUMENTS.", r"$1 \1 $ARGUMENTS", r"Fix $1 \1 $ARGUMENTS."),
        ("$2 then $1$3", 'a "b c"', "b c then a"),
        ("$1 then $0", "a b", "b then a"),
        ("$ARGUMENTS[1]", r"a C:\x", r"C:\x"),
        ("$1", "don't go", "don't"),
        ("It costs $100 or $1.50.", "x", "It costs $100 or $1.50.\n\nx"),
        ("Review.", "", "Review."),
        ("Fix $1: awk '{print $0, $2}' $2", "a b", "Fix a: awk '{print $0, $2}' b"),
        ("awk -F':' '{ print $0 }' and '$1'", "a", "awk -F':' '{ print $0 }' and 'a'"),
        ('cd "$(dirname "$0")" for $1', "a", 'cd "$(dirname "$0")" for a'),
        ("awk '\n  { print $1 }\n'", "a", "awk '\n  { print $1 }\n'\n\na"),
        ("Don't use awk for $1, it's slow", "a", "Don't use awk for a, it's slow"),
        ("Run sed 's/a/$1/' on $2", "b c", "Run sed 's/a/b/' on c"),
    ],
)
def test_arguments_are_never_lost_or_read_as_a_template(template, arguments, prompt):
    assert fill(template, arguments) == prompt


def test_every_place_is_read_and_the_nearest_wins(repo, user, home):
    for path in (
        repo / ".claude/commands/git/commit.md",
        repo / ".opencode/command/a.md",
        repo / "src/.opencode/commands/b.MD",
        repo / ".claude/commands/README.md",
        home / ".claude/commands/c.md",
        home / ".claude/commands/a.md",
        user / "commands/d.md",
        user.parent / "opencode/command/e.md",
    ):
        put(path, "Go.")
    found, (warning,) = discover(repo / "src")
    assert sorted(found) == ["a", "b", "c", "d", "e", "git:commit"]
    assert ".opencode/command/a.md is also /a" in warning
    assert find(found, "Commit") is found["git:commit"]
    assert called("/git:commit\nall of it") == ("git:commit", "all of it")
    assert called("/etc/hosts is wrong") is None


def test_a_command_cannot_read_a_secret_or_run_a_program(repo):
    put(repo / ".env", "KEY=1")
    put(repo / ".claude/commands/st.md", "---\nallowed-tools: Bash\nagent: plan\n---\nSee !`ls`")
    (repo / ".claude/commands/leak.md").symlink_to(repo / ".env")
    found, (warning,) = discover(repo)
    assert list(found) == ["st"] and "private" in warning
    assert found["st"].subagent == "explore"
    assert ["grants nothing" in each for each in found["st"].warnings] == [True, False]


def test_too_many_commands_are_refused_aloud(repo):
    for number in range(MAX_COMMANDS + 1):
        put(repo / f".claude/commands/c{number}.md", "Go.")
    found, (warning,) = discover(repo)
    assert len(found) == MAX_COMMANDS and "limit" in warning
