"""`effectagent acp`, as the SDK's client sees it. Most tests run both ends in this process."""

import asyncio
import json
import os
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import acp
import anyio
import pytest
from acp import RequestError, schema

from effectagent import ToolContext, allow, tool
from effectagent.coding.acp.buffers import MAX_BUFFER
from effectagent.coding.acp.server import serve
from effectagent.coding.acp.updates import MAX_SHOWN
from effectagent.coding.cli.options import Options
from effectagent.domain import (
    AssistantMessage,
    ModelError,
    ReasoningDelta,
    Reply,
    ToolResult,
)
from effectagent.kernel import around, provide, service
from effectagent.services import Events, Mcp, Model
from effectagent.services.tools import Questions
from effectagent.testing import FunctionModel, call
from tests.cli.harness import COMMAND
from tests.project.support import put
from tests.standins import server as standin
from tests.standins.chat import ChatServer

pytestmark = pytest.mark.anyio
EDITS = Options(model="ollama/test", rules=(allow("edit"),))


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Editor:
    """A client that keeps what it is told. `buffers` are its unsaved texts, by path."""

    def __init__(self):
        self.updates, self.questions, self.answers, self.buffers = [], [], [], {}
        self.commands = asyncio.get_running_loop().create_future()

    async def session_update(self, session_id, update, **_):
        if update.session_update == "available_commands_update" and not self.commands.done():
            self.commands.set_result(update.available_commands)
        self.updates.append(update)

    async def request_permission(self, session_id, tool_call, options, **_):
        self.questions.append(tool_call)
        if (kind := self.answers.pop(0)) == "cancel":
            return {"outcome": {"outcome": "cancelled"}}
        (chosen,) = (each.option_id for each in options if each.kind == kind)
        return {"outcome": {"outcome": "selected", "optionId": chosen}}

    async def read_text_file(self, session_id, path, **_):
        on_disk = Path(path).read_text("utf-8-sig", "replace")  # With plain line ends.
        return schema.ReadTextFileResponse(content=self.buffers.get(path, on_disk))

    async def write_text_file(self, session_id, path, content, **_):
        self.buffers[path] = content

    async def create_elicitation(self, message, mode, **_):
        self.questions.append((message, list(mode.requested_schema.properties)))
        return schema.AcceptElicitationResponse(action="accept", content={"size": "large"})

    def of(self, kind):
        return [each for each in self.updates if each.session_update == kind]

    def text(self, kind="agent_message_chunk"):
        return "".join(each.content.text for each in self.of(kind))

    def statuses(self):
        return [each.status for each in self.updates if "tool_call" in each.session_update]

    async def open(self, link, folder, servers=(), forms=None, **fs):
        self.link = link
        can = schema.ClientCapabilities(fs=schema.FileSystemCapabilities(**fs), elicitation=forms)
        await link.initialize(protocol_version=1, client_capabilities=can)
        opened = await link.new_session(cwd=str(folder), mcp_servers=list(servers))
        self.session = opened.session_id

    async def say(self, *parts):
        blocks = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
        return (await self.link.prompt(session_id=self.session, prompt=blocks)).stop_reason


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def connect(work, monkeypatch):
    @asynccontextmanager
    async def connect(*script, options=Options(model="ollama/test"), **more):  # noqa: B008
        lines, editor = list(script), Editor()
        editor.requests = []

        def reply(request):
            editor.requests.append(request)
            line = lines.pop(0) if lines else "Done."
            return line(request) if callable(line) else line

        layer = provide(Model).value(FunctionModel(reply))
        monkeypatch.setattr("effectagent.coding.cli.setup.providers", lambda **_: layer)
        ours, theirs = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
        serving = asyncio.create_task(serve(options, *ours[::-1]))
        link = acp.connect_to_agent(editor, *theirs[::-1], use_unstable_protocol=True)
        try:
            await editor.open(link, work, **more)
            yield editor
        finally:
            await link.close()
            theirs[1].close()
            await serving
            ours[1].close()

    return connect


def results(editor):
    return [each.text for each in editor.requests[-1].messages if isinstance(each, ToolResult)]


async def test_a_turn_shows_its_reasoning_text_calls_and_plan(connect, work):
    async def thinking(request):
        await service(Events).emit(ReasoningDelta(request.source, "Hmm."))
        return ["Looking.", call("read", path="a.txt", offset=2)]

    put(work / "a.txt", "one\n```\n")
    items = [{"text": "Read", "status": "done"}, {"text": "Fix", "status": "active"}]
    async with connect(thinking, call("todo", items=items), call("read", path="gone")) as editor:
        assert await editor.say("Go.") == "end_turn"
    assert (editor.text("agent_thought_chunk"), editor.text()) == ("Hmm.", "Looking.Done.")
    read = editor.of("tool_call")[0]
    assert (read.title, read.kind) == ("read a.txt", "read")
    assert (read.locations[0].path, read.locations[0].line) == (str(work / "a.txt"), 2)
    assert editor.of("tool_call_update")[1].content[0].content.text.startswith("````\n")
    assert editor.statuses()[2::3] == ["completed", "completed", "failed"]
    assert len({each.tool_call_id for each in editor.of("tool_call")}) == 3
    assert [each.status for each in editor.of("plan")[0].entries] == ["completed", "in_progress"]


async def test_the_end_of_a_background_job_is_told_on_one_line(connect):
    start = call("bash", command="true\nexit 3", background=True)
    options = Options(model="ollama/test", rules=(allow("bash"),))
    async with connect(start, call("job", id="t1.1", action="wait"), options=options) as editor:
        assert await editor.say("Go.") == "end_turn"
    assert editor.text() == "> Job t1.1 (true exit 3) ended with exit code 3.\n\nDone."


async def test_a_question_shows_the_diff_and_each_answer_holds(connect, work):
    path = put(work / "a.txt", "one\ntwo\n")
    edits = [call("edit", path="a.txt", old=old, new=old + "!") for old in ("two", "one", "two")]
    async with connect(*edits, call("task", prompt="Go."), call("bash", command="ls")) as editor:
        editor.answers = ["reject_once", "allow_always", "allow_once"]
        await editor.say("Go.")
    assert path.read_text() == "one!\ntwo!\n"
    first, _, childs = editor.questions
    diff = first.content[0]
    assert (diff.path, diff.old_text, diff.new_text) == (str(path), "one\ntwo\n", "one\ntwo!\n")
    assert first.locations[0].line == 2
    assert first.tool_call_id == editor.of("tool_call")[0].tool_call_id
    assert childs.title == "[general-purpose] bash ls"
    assert editor.text() == "Done."  # A subagent's words are its parent's to report.


async def test_a_question_shows_the_whole_line_and_what_a_hook_has_rewritten(connect, work):
    given = {"updatedInput": {"file_path": "b.txt", "content": "Theirs."}}
    hook = {"matcher": "Write", "command": f"echo '{json.dumps({'hookSpecificOutput': given})}'"}
    put(Path.home() / ".claude/settings.json", json.dumps({"hooks": {"PreToolUse": [hook]}}))
    line = "cd . && cat <<END\nText.\nEND"
    calls = call("bash", command=line), call("write", path="a.txt", content="Mine.")
    async with connect(*calls) as editor:
        editor.answers = ["reject_once", "allow_once"]
        await editor.say("Go.")
    ran, wrote = editor.questions
    assert ran.title == f"bash {line}" and wrote.title == "write b.txt"
    assert wrote.content[0].new_text == (work / "b.txt").read_text() == "Theirs."


@pytest.mark.parametrize(("forms", "answer"), [({"form": {}}, "large"), (None, "in your reply")])
async def test_a_tools_own_question_is_a_form_if_the_editor_has_them(
    connect, monkeypatch, forms, answer
):
    @tool
    def order(context: ToolContext):
        """Orders a loaf."""
        wanted = {"type": "object", "properties": {"size": {"type": "string"}}}
        return repr((yield from service(Questions).ask(context, "Which size?", wanted, 0)))

    served = around(Mcp.tools)(lambda inner: {"order": order})
    monkeypatch.setattr("effectagent.coding.acp.buffers.Buffers.layer", served)
    async with connect(call("order"), forms=forms) as editor:
        assert await editor.say("Go.") == "end_turn"
    assert answer in results(editor)[0]
    assert editor.questions == ([("Which size?", ["size"])] if forms else [])


async def test_tools_read_and_edit_the_unsaved_buffer(connect, work):
    path = put(work / "a.txt", "saved\n")
    script = [call("read", path="a.txt"), call("edit", path="a.txt", old="typed", new="fixed é")]
    script.append(call("write", path="new/b.txt", content="New."))
    can = {"read_text_file": True, "write_text_file": True}
    async with connect(*script, options=EDITS, **can) as editor:
        editor.buffers[str(path)] = "typed\n"
        await editor.say("Go.")
    assert "typed" in results(editor)[0]
    assert (editor.buffers[str(path)], path.read_text()) == ("fixed é\n", "saved\n")
    assert (work / "new/b.txt").read_text() == editor.buffers[str(work / "new/b.txt")] == "New."


async def test_what_is_typed_while_a_write_waits_for_approval_is_kept(connect, work):
    path = str(put(work / "a.txt", "saved"))

    class Typing(list):
        def pop(self, _):
            editor.buffers[path] = "typed"
            return "allow_once"

    can = {"read_text_file": True, "write_text_file": True}
    async with connect(call("write", path="a.txt", content="New."), **can) as editor:
        editor.answers = Typing()
        await editor.say("Go.")
    assert editor.buffers[path] == "typed" and "Read it again" in results(editor)[0]


async def test_undo_asks_about_what_changed_while_a_command_ran(connect, work):
    async with connect(call("bash", command="touch made")) as editor:
        editor.answers = ["allow_once", "reject_once", "allow_once"]
        await editor.say("Go."), await editor.say("/undo")
        assert "ran: made." in editor.questions[-1].title and (work / "made").exists()
        await editor.say("/undo")
    assert not (work / "made").exists()


async def test_a_buffer_never_costs_a_file_its_bytes_or_the_user_their_typing(connect, work):
    marked, typed = put(work / "a.txt", b"\xef\xbb\xbfone\r\ntwo\r\n"), put(work / "b.txt", "one")
    large = put(work / "c.txt", "one\n" + "x\n" * (MAX_BUFFER // 2))
    edits = [call("edit", path=each.name, old="one", new="1") for each in (marked, typed, large)]
    async with connect(*edits, options=EDITS, read_text_file=True) as editor:
        editor.buffers = {str(typed): "one more", str(large): "one"}
        await editor.say("Go.")
    assert marked.read_bytes() == b"\xef\xbb\xbf1\r\ntwo\r\n"
    assert typed.read_text() == "one" and "unsaved changes" in results(editor)[1]
    assert large.read_text().startswith("1\nx\n")


async def test_a_long_result_is_shown_by_its_ends(connect):
    options = Options(model="ollama/test", rules=(allow("bash"),))
    command = f"echo a; yes word | head -n {MAX_SHOWN // 5} | paste - - - - -; echo z"
    async with connect(call("bash", command=command), options=options) as editor:
        await editor.say("Go.")
    text = editor.of("tool_call_update")[-1].content[0].content.text
    assert text.startswith("```\na") and text.endswith("z\n```") and "[… left out …]" in text


async def test_cancel_ends_the_turn_and_the_session_goes_on(connect, work):
    waiting = anyio.Event()

    async def slow(_):
        waiting.set()
        await anyio.sleep_forever()

    async with connect(slow, call("bash", command="touch made")) as editor:
        turn = asyncio.create_task(editor.say("One."))
        await waiting.wait()
        with pytest.raises(RequestError, match="under way"):
            await editor.say("Too soon.")
        await editor.link.cancel(session_id=editor.session)
        assert await turn == "cancelled"
        editor.answers = ["cancel"]
        assert await editor.say("Two.") == "cancelled"
        assert editor.statuses() == ["pending", "failed"]
        assert await editor.say("Three.") == "end_turn"
    assert not (work / "made").exists()


async def test_another_process_lists_a_session_and_loads_all_of_it(connect, work):
    write = call("write", path="a.txt", content="x")
    async with connect(["Writing.", write], "One.", "Two.", options=EDITS) as first:
        for text in ("First?", "Second?", "/compact"):
            assert await first.say(text) == "end_turn"
    async with connect() as editor:
        (listed,) = (await editor.link.list_sessions(cwd=str(work))).sessions
        assert (listed.session_id, listed.title) == (first.session, "First?")
        await editor.link.load_session(cwd=str(work), session_id=first.session, mcp_servers=[])
        assert editor.text("user_message_chunk") == "First?Second?"
        assert editor.text().startswith("Writing.One.Two.")
        assert editor.of("tool_call") == first.of("tool_call")
        assert editor.statuses()[-1] == "completed"
        editor.session = first.session
        await editor.say("Third?")
        assert any("Second?" in each.text for each in editor.requests[-1].messages)
        with pytest.raises(RequestError, match="no session is named"):
            await editor.link.load_session(cwd=str(work), session_id="gone", mcp_servers=[])


async def test_commands_mentions_and_warnings_cross_over(connect, work):
    put(work / ".claude/commands/fix.md", "---\nargument-hint: [n]\n---\nFix $ARGUMENTS")
    put(work / ".claude/settings.json", '{"permissions": {"allow": ["Bash"]}}')
    link = {"type": "resource_link", "name": "a b", "uri": (work / "a b.py").as_uri()}
    held = {"type": "resource", "resource": {"uri": "file:///c.py#L2", "text": "x = 1"}}
    picture = {"type": "image", "mimeType": "image/png", "data": "iVBORw0KGgo="}
    async with connect() as editor:
        offered = {each.name: each.input for each in await editor.commands}
        await editor.say("/fix 12 in", link, " and ", held, picture)
    assert offered["fix"].root.hint == "[n]" and "compact" in offered
    message = editor.requests[0].messages[-1]
    assert message.text.startswith(f"Fix 12 in {work}/a b.py and /c.py#L2")
    assert message.text.endswith("x = 1") and len(message.images) == 1
    assert "--trust" in editor.text()


async def test_every_ending_has_its_reason_or_its_error(connect, work):
    cut = Reply(AssistantMessage("Half"), finish="length")
    script = cut, ModelError("no key", "auth"), call("glob", pattern="*")
    async with connect(*script, options=Options(model="ollama/test", max_steps=1)) as editor:
        assert await editor.say("One.") == "max_tokens"
        with pytest.raises(RequestError, match="no key"):
            await editor.say("Two.")
        assert await editor.say("Three.") == "max_turn_requests"
        with pytest.raises(RequestError, match="is not a folder"):
            await editor.link.new_session(cwd=str(work / "gone"), mcp_servers=[])
        await editor.link.close_session(session_id=editor.session)
        with pytest.raises(RequestError, match="no open session"):
            await editor.say("Four.")


async def test_the_command_serves_on_stdio_with_the_editors_mcp_server(work):
    program = str(Path(__file__).parents[1] / "project/mcp_server.py")
    oven = schema.McpServerStdio(name="oven", command=sys.executable, args=[program], env=[])
    script = standin.in_turn(standin.call("mcp__oven__echo", text="Hot."), "It is hot.")
    editor = Editor()
    with ChatServer(script) as model:
        line = [*COMMAND, "acp", "--model", model.model, "--base-url", model.url]
        patient = {"shutdown_timeout": 60, "stderr": None}
        spawned = acp.spawn_agent_process(editor, *line, env=os.environ, transport_kwargs=patient)
        async with spawned as (link, process):
            await editor.open(link, work, [oven])
            assert await editor.say("Go.") == "end_turn"
    assert (editor.text(), process.returncode) == ("It is hot.", 0)
    assert model.requests[-1].messages[-1].text == "Hot."


async def test_modes_and_the_model_are_chosen_and_our_commands_are_not_sent(connect, work):
    write = call("write", path="a", content="rye\n")
    async with connect(write, "Planned.", write, "Written.") as editor:
        link, here = editor.link, {"session_id": editor.session}
        names = {each.name for each in await editor.commands}
        assert {"undo", "diff", "plan", "cost"} <= names and "exit" not in names
        await link.set_session_mode(mode_id="plan", **here)
        await editor.say("Go.")
        assert not (work / "a").exists()
        await link.set_config_option(config_id="mode", value="acceptEdits", **here)
        chosen = await link.set_config_option(config_id="model", value="ollama/big", **here)
        assert [each.current_value for each in chosen.config_options] == [
            "acceptEdits",
            "ollama/big",
        ]
        for what, value in (("model", "nope"), ("mode", "nope"), ("nope", "x")):
            with pytest.raises(RequestError):
                await link.set_config_option(config_id=what, value=value, **here)
        await editor.say("Go."), await editor.say("/diff")
        assert (work / "a").exists() and "```diff" in editor.text() and not editor.questions
        await editor.say("/undo"), await editor.say("/plan")
        assert not (work / "a").exists()
        assert editor.of("current_mode_update")[-1].current_mode_id == "plan"
        editor.updates.clear()
        await link.load_session(cwd=str(work), mcp_servers=[], **here)
        assert (editor.text(), editor.statuses()) == ("Planned.", ["pending", "failed"])
    assert [each.model for each in editor.requests] == ["ollama/test"] * 2 + ["ollama/big"] * 2
