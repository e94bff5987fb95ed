"""Reports, of sessions that the real loop made."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from html.parser import HTMLParser

import pytest
from attrs import evolve

from effectagent import Agent, CompactionConfig, allow, deny, run_pure, run_sync
from effectagent.coding.cli.app import invoke
from effectagent.coding.cli.report import collect, to_data
from effectagent.coding.cli.report.page import to_html
from effectagent.coding.cli.report.words import render
from effectagent.domain import (
    AssistantMessage,
    Compacted,
    ModelError,
    Pruned,
    Reply,
    SessionNotFound,
    StepStarted,
    Usage,
)
from effectagent.kernel import service
from effectagent.layers import approvals, on_event, store
from effectagent.services import Exit, Sessions, ToolOutput
from effectagent.testing import (
    FunctionModel,
    MemoryFiles,
    ScriptedModel,
    ScriptedShell,
    StrictModel,
    call,
    doubles,
)

HOSTILE = '</pre></title><script>alert(1)</script><img src=x onerror="a">[red]\x1b[2J\u202e&amp;{x}'


def fetch(n: int) -> str:
    """Fetch."""
    return f"page {n} " + "lorem ipsum " * 120


def worker(steps):
    """A model that thinks aloud and fetches, so that both prunes and compactions are needed."""
    taken = Counter()

    def decide(request):
        if request.purpose != "turn":
            return f"summary at {taken.total()}"
        taken[request.source.session] += 1
        n = taken.total()
        return "finished" if n >= steps else ["thinking " * 30, call("fetch", n=n)]

    return FunctionModel(decide, 8000)


def reported(agent, layers, prompt="the task", session="s"):
    run_pure(agent.ask(prompt, session=session), layers)
    return run_pure(collect(session), layers).unwrap()


def priced(cost, *calls):
    return Reply(AssistantMessage("ok", calls), Usage(20, 10, 75, 5, cost))


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.texts, self.source = [], [], to_html(report)
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def count(self, tag, kind):
        return sum(name == tag and attrs.get("class") == kind for name, attrs in self.tags)


@pytest.fixture(scope="module")
def busy():
    events = []
    layers = doubles(worker(80)).add(on_event(events.append))
    return reported(Agent("p/m", tools=[fetch]), layers), events


def test_it_agrees_with_what_the_run_said_of_itself(busy):
    report, events = busy
    assert [s.tokens for s in report.steps] == [e.tokens for e in events if type(e) is StepStarted]
    assert {step.trigger for step in report.steps} == {6000}
    edits = [event for event in events if isinstance(event, Pruned | Compacted)]
    assert {type(event) for event in edits} == {Pruned, Compacted}
    assert [(e.kind == "prune", e.reason, e.before, e.after) for e in report.edits] == [
        (type(e) is Pruned, e.reason, e.before, e.after) for e in edits
    ]


def test_each_summary_is_beside_what_it_replaced(busy):
    report, _ = busy
    first, second = report.edits_of("compaction")[:2]
    assert first.summary == f"summary at {first.step}"
    assert "the task" not in [each.text for each in first.replaced]  # It stays verbatim.
    assert first.replaced[0].text.endswith('fetch({"n": 1})')
    assert second.replaced[0].speaker == "earlier summary"
    page = Page(report)
    pair = page.source.split('class="pair"')[1]
    assert first.summary in pair
    assert "fetch({&quot;n&quot;: 1})" in pair
    assert page.count("a", "prune") == len(report.edits_of("prune"))
    assert page.count("a", "compaction") == len(report.edits_of("compaction"))
    assert page.count("path", "trigger") == 1


def test_the_terminal_marks_edits_and_a_pipe_gets_no_colour(busy, capsys):
    render(busy[0])
    out = capsys.readouterr().out
    axis = next(line for line in out.splitlines() if "0 └" in line)
    assert axis.count("C") == len(busy[0].edits_of("compaction"))
    assert "p" in axis
    assert "trigger 6,000" in out
    assert re.search(r"\n  kept \d+ messages whole.*; cost no reported tokens\n", out)
    assert "\x1b" not in out


def test_a_compaction_says_what_it_kept_and_cost(capsys):
    model = ScriptedModel("One.", "Two.", "Three.", summaries=[priced(0.25)])
    agent, layers = Agent(compaction=CompactionConfig(keep_messages=2)), doubles(model)
    for prompt in ("Use tabs.", "Use rye.", "Bake."):
        run_pure(agent.ask(prompt, session="s"), layers).unwrap()
    run_pure(agent.compact("s"), layers).unwrap()
    render(report := run_pure(collect("s"), layers).unwrap())
    said = "kept 2 messages whole, 2 earlier messages of the user; cost 110 tokens, 75% cached"
    assert f"replaced 4 messages (asked for)\n  {said}, $0.2500\n" in capsys.readouterr().out
    assert to_data(report)["edits"][0]["kept"]["said"] == 2


def test_a_compaction_says_what_it_had_no_room_for(capsys):
    def guide() -> ToolOutput:
        return ToolOutput("Knead.", pins={"instructions:guide": "Knead."}, protected=True)

    config = CompactionConfig(keep_messages=2, keep_user_tokens=0, keep_instruction_tokens=0)
    agent = Agent(tools=[guide], compaction=config)
    layers = doubles(ScriptedModel(call("guide"), "One.", "Two.", "Three."))
    for prompt in ("Use tabs.", "Use rye.", "Bake."):
        run_pure(agent.ask(prompt, session="s"), layers).unwrap()
    run_pure(agent.compact("s"), layers).unwrap()
    render(run_pure(collect("s"), layers).unwrap())
    out = " ".join(capsys.readouterr().out.split())
    assert "; dropped 2 earlier messages of the user, 1 set of instructions; cost" in out


@pytest.mark.parametrize("columns", [20, 80])
def test_a_narrow_terminal_without_unicode(busy, monkeypatch, columns):
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", stdout)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(columns))
    view = busy[0].view
    render(evolve(busy[0], view=evolve(view, info=evolve(view.info, title="你好"))))
    stdout.seek(0)
    out = re.sub(r"\x1b\[[\d;]*m", "", stdout.read())
    assert "###" in out
    assert max(map(len, out.splitlines())) <= columns


def test_the_trigger_line_moves_when_a_refusal_shows_the_real_window():
    model = StrictModel(worker(30), 4000, advertised=100_000)
    report = reported(Agent(tools=[fetch]), doubles(model))
    assert report.edits_of("compaction")[0].reason == "refused"
    assert (report.steps[0].trigger, report.steps[-1].trigger) == (80_000, 3000)
    assert Page(report).count("path", "trigger") == 2
    off = reported(Agent(tools=[fetch], compaction=False), doubles(worker(3)))
    assert Page(off).count("path", "trigger") == 0


@pytest.mark.parametrize(
    ("main", "child", "shown", "cost"),
    [
        (0.25, 1.0, "$1.50", 1.5),
        (0.0, 0.0, "$0.0000", 0.0),
        (0.25, None, "at least $0.5000", None),
        (None, None, "unknown", None),
    ],
)
def test_a_tree_is_summed_once_and_unknown_is_not_free(main, child, shown, cost, capsys):
    model = ScriptedModel(
        priced(main, call("task", agent="explore", prompt="look")),
        priced(main),
        agents={"explore": [priced(child)]},
    )
    report = reported(Agent(tools=["task"]), layers := doubles(model))
    data = json.loads(json.dumps(to_data(report)))
    assert (data["usage"]["input"], data["usage"]["cost"], data["cacheShare"]) == (60, cost, 0.75)
    assert [step["tokens"] for step in data["context"]] == [100, 100]
    assert to_data(run_pure(collect("s/t1.1"), layers).unwrap()) == data["subagents"][0]
    assert f"<dt>Cost</dt><dd>{shown}</dd>" in to_html(report)
    render(report)
    out = capsys.readouterr().out
    assert f"330 tokens, 75% cached, cost {shown}\n" in out
    assert re.search(r"└─ explore t1.1 +done +1 +0 +0 +110 +75%", out)


def test_all_text_stays_text(capsys):
    name = HOSTILE.replace("\x1b", "").replace("\u202e", "")
    model = ScriptedModel(
        [HOSTILE, call("task", agent=HOSTILE, prompt=HOSTILE), call(HOSTILE)],
        *(call("fetch", n=n) for n in range(2)),
        ModelError(HOSTILE),
        agents={HOSTILE: [HOSTILE]},
        summaries=[HOSTILE] * 3,
    )
    config = CompactionConfig(trigger_messages=8)
    agent = Agent(HOSTILE, tools=[fetch], subagents=[Agent(name=HOSTILE)], compaction=config)
    report = reported(agent, doubles(model), HOSTILE, name)
    assert report.edits_of("compaction")
    assert (report.view.status, report.subagents[0].view.answer) == ("failed", HOSTILE)
    page = Page(report)
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    assert all(attrs.get("href", "#")[0] == "#" and "src" not in attrs for _, attrs in page.tags)
    assert "".join(page.texts).count(name) > 10
    render(report)
    out = capsys.readouterr().out
    assert name in out
    assert not {"\x1b", "\u202e"} & set(out + page.source)


def test_sessions_with_nothing_to_show(capsys):
    layers = doubles(ScriptedModel(ModelError("no key", "auth")))
    assert isinstance(run_pure(collect("s"), layers).failure(), SessionNotFound)
    run_pure(service(Sessions).create("s"), layers)
    for report in (run_pure(collect("s"), layers).unwrap(), reported(Agent(), layers)):
        render(report)
        assert to_data(report)["steps"] == 0
        assert "<svg" not in to_html(report)
        assert "$0" not in to_html(report)
    assert "error: no key" in capsys.readouterr().out


def test_five_thousand_steps_stay_small_and_every_link_leads_somewhere(capsys):
    report = reported(Agent(tools=[fetch], max_steps=0), doubles(worker(5000)))
    assert len(report.steps) == 5000
    page = Page(report)
    assert len(page.source) < 6_000_000
    assert page.count("circle", "step") == 5000
    assert page.count("a", "compaction") == 2 * len(
        report.edits_of("compaction")
    )  # The whole, and close up.
    ids = {attrs["id"] for _, attrs in page.tags if "id" in attrs}
    assert {attrs["href"][1:] for tag, attrs in page.tags if tag == "a"} == ids
    render(report)
    assert len(capsys.readouterr().out.splitlines()) < 50  # Two charts, and the latest edits.


def test_the_command_writes_a_page_that_a_browser_shows(tmp_path, capsys):
    db, page = str(tmp_path / "db"), tmp_path / "page.html"
    work = Agent(tools=[fetch]).ask(f"你好 {HOSTILE}", session="s")
    run_sync(work, doubles(worker(60)).add(store(db))).unwrap()
    assert invoke(["sessions", "show", "s", "--db", db, "--html", str(page), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 60
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --dump-dom"
    )
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'user'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    assert "<h1>你好 &lt;/pre&gt;" in dom
    assert '<polyline class="size"' in dom
    assert "<script" not in dom


def test_the_page_shows_each_call_folded_with_its_diff_output_or_failure():
    model = ScriptedModel(
        ["I will fix it.", call("edit", path="a", old="one", new=HOSTILE)],
        call("bash", command="make"),
        call("read", path="b"),
        call("write", path="c", content="x"),
    )
    shell = ScriptedShell({"make": Exit("start " + "x" * 20_000 + " the cause", 2)})
    rules = [allow("edit:a"), allow("bash"), deny("read:b")]
    world = doubles(model, files=MemoryFiles({"a": "one"}), shell=shell)
    agent = Agent(tools=["*"], permissions=rules)
    page = to_html(reported(agent, world.add(approvals(lambda _: "pause"))))
    assert "4 calls, 1 failed, 1 denied, 1 unfinished" in page and "I will fix it." in page
    assert "<details><summary><code>edit a</code></summary>" in page
    assert "<del>-one</del><ins>+&lt;/pre&gt;&lt;/title&gt;&lt;script&gt;" in page
    assert "<script" not in page and "\x1b" not in page
    assert re.search(r"start x{4000,5000}\n\[… left out …]\nx{4000,5000} the cause", page)
