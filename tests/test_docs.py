"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import seed

from tests.standins.chat import ChatServer
from tests.standins.messages import MessagesServer
from tests.standins.server import call, in_turn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def execute(script):
    done = subprocess.run(
        [sys.executable, script], cwd=script.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@each_page
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch, capfd):
    """Blocks fenced as `py` need a key or a server, so they are only compiled."""
    for block in blocks(page, "py"):
        compile(block, page.name, "exec")
    (script := tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    printed = capfd.readouterr().out
    for shown in re.findall(r"prints:\n\n```text\n(.*?)^```", page.read_text(), re.S | re.M):
        assert shown in printed


def typed(command, folder):
    """What a terminal shows for this command."""
    line = command.replace("python", shlex.quote(sys.executable), 1)
    done = subprocess.run(
        ["env", "COLUMNS=80", *shlex.split(line)], cwd=folder, capture_output=True, text=True
    )
    killed = done.returncode == -signal.SIGKILL
    assert killed or done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr + "Killed\n" * killed


def test_the_tutorial_shows_what_its_commands_print(tmp_path):
    page = ROOT / "docs/tutorial.md"
    for listing in blocks(page, "py"):
        (tmp_path / listing.split()[1]).write_text(listing)
    commands = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks(page, "console")), re.M)
    assert len(commands) == page.read_text().count("\n$ ") > 0
    untimed = re.compile(r" in [\d.]+s$", re.M)
    for command, shown in commands:
        assert untimed.sub("", typed(command, tmp_path)) == untimed.sub("", shown), command


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_a_property_test_tells_the_story_that_is_shown(page):
    [listing] = [each for each in blocks(ROOT / page, "py") if "worlds" in each]

    def run(source):
        exec(source.replace("@given", "@seed(0)\n@given"), names := {"seed": seed})
        next(test for name, test in names.items() if name.startswith("test_"))()

    with pytest.raises(AssertionError) as failed:
        run(listing)
    assert blocks(ROOT / page, "text")[0] in "\n".join(failed.value.__notes__)
    if "tutorial" in page:
        run(listing.replace("0 < euros <= 9", "0 < euros <= 9 - sum(context.deps)"))


def test_the_readmes_examples_run_against_a_stand_in(tmp_path, monkeypatch):
    (script := tmp_path / "readme.py").write_text("\n".join(blocks(PAGES[0], "py")[:2]))
    replies = in_turn(call("weather", city="Oslo"), "No.", "Dry.", "Wet.", "No.")
    with MessagesServer(replies) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.root)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
        assert execute(script) == "No.\nPosted: Dry.\nPosted: Wet.\n"
        assert execute(script) == "No.\n"  # The workflow has finished.
    assert server.requests[1].messages[-1].text == "Sunny in Oslo."


def test_the_providers_example_for_a_local_server_runs_against_a_stand_in(capsys):
    [example] = [b for b in blocks(ROOT / "docs/providers.md", "py") if "base_url" in b]
    with ChatServer(in_turn("Good day.")) as server:
        exec(example.replace("http://127.0.0.1:8080", server.root), {})
    assert capsys.readouterr().out == "Good day.\n"


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("swap_provider", "script: It is sunny. (2 steps)\nfunction: Sunny in Oslo. (2 steps)\n"),
        ("custom_interpreter", 'rye\naudit: {"item": "rye", "count": 3}\n9.00, or 13.50.\n'),
        ("redact", "Did [e-mail] place order 7? Order 7 is from [e-mail].\n"),
        ("cache", "['Rye, mostly.', 'Rye, mostly.'] from 1 model call\n"),
        ("trigger", "The book is done. (2 compactions)\n"),
        ("test_pure_core", "passed: test_faults_and_crashes_lose_nothing_and_repeat_nothing\n"),
    ],
)
def test_an_example_runs_outside_the_checkout(name, ending, tmp_path):
    script = shutil.copy(ROOT / f"docs/examples/{name}.py", tmp_path)
    assert execute(Path(script)).endswith(ending)


def test_the_index_lists_every_page():
    index = (ROOT / "docs/index.md").read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.name})" not in index] == ["index.md"]
