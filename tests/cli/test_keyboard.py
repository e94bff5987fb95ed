"""The command in a real pseudo-terminal."""

import os
import pty
import re
import select
import signal
import subprocess
import threading
from contextlib import contextmanager

from attrs import evolve

from effectagent.domain import AssistantMessage
from tests.standins.chat import ChatServer
from tests.standins.server import SILENCE, call, in_turn


class Terminal:
    def __init__(self, descriptor, process):
        self.descriptor, self.process, self.unread = descriptor, process, b""

    def expect(self, *texts):
        """All that was shown up to the last of them."""
        shown = b""
        for text in map(str.encode, texts):
            while text not in self.unread:
                assert select.select([self.descriptor], [], [], 60)[0], self.unread[-2000:]
                self.unread += os.read(self.descriptor, 1 << 16)
            before, _, self.unread = self.unread.partition(text)
            shown += before + text
        return shown.decode()

    def type(self, text):
        data = text.encode()
        while data:
            readable, writable, _ = select.select([self.descriptor], [self.descriptor], [], 60)
            if readable:
                self.unread += os.read(self.descriptor, 1 << 16)
            if writable:
                data = data[os.write(self.descriptor, data[:512]) :]

    def leave(self):
        self.type("\x04"), self.expect("session ")
        assert self.process.wait(60) == 0


@contextmanager
def terminal(cli, server, *arguments, **environment):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    line = cli.line(*arguments, "--dir", cli.dir, server=server)
    process = subprocess.Popen(line, env={**os.environ, "TERM": "xterm", **environment}, **streams)
    try:
        yield Terminal(ours, process)
    finally:
        process.kill(), process.wait()
        os.close(ours), os.close(theirs)


def together(*messages):
    calls = (evolve(each.calls[0], id=f"c{n}") for n, each in enumerate(messages))
    return AssistantMessage("", tuple(calls))


def test_keys_typed_before_a_question_are_a_message_and_no_answer(cli):
    (cli.dir / "keep.txt").touch()
    thinking, typed = threading.Event(), threading.Event()

    def decide(seen):
        if len(seen.messages) > 1:
            return f"Heard {seen.messages[-1].text}"
        thinking.set()
        typed.wait(60)
        return together(call("bash", command="rm keep.txt"), call("bash", command="touch new"))

    with ChatServer(decide) as server, terminal(cli, server, "chat") as it:
        it.expect("you>"), it.type("Tidy up\r")
        assert thinking.wait(60)
        it.type("yes\ralw"), it.expect("alw"), typed.set()
        it.expect("[o]nce"), it.type("n I need it\r")
        it.expect("bash touch new", "[o]nce"), it.type("o\r")  # It runs, though a message waits.
        it.expect("Heard yes", "you> alw"), it.type("ays\x1b\rso\r")  # That was Alt-Enter.
        it.expect("Heard always"), it.leave()
    assert sorted(os.listdir(cli.dir)) == ["keep.txt", "new"]
    assert server.requests[1].messages[-3].text.endswith("I need it")
    assert server.requests[-1].messages[-1].text == "always\nso"


def test_a_paste_steers_a_running_turn_whole_and_no_more_commands_start(cli):
    waits = call("bash", command="echo li''ve; for _ in {1..999}; do [ -e go ] || sleep .05; done")
    replies = together(waits, call("bash", command="touch second")), "Heard."
    paste = f"/undo\nwait, do not do that\n{'x' * 6003}"
    with (
        ChatServer(in_turn(*replies)) as server,
        terminal(cli, server, "chat", "Go.", "--allow", "bash") as it,
    ):
        shown = it.expect("│ live", "Esc stops")
        it.type(f"\x1b[200~{paste}\x1b[201~\r".replace("\n", "\r"))
        shown += it.expect("you> /undo")
        it.type("/jobs\r"), it.expect("No job is running")  # So the paste is stored.
        (cli.dir / "go").touch()
        shown += it.expect("Heard.")
        it.leave()
    assert "\x1b[?2004h" in shown and "\x1b[?2004l" not in shown  # A paste is always known for one.
    assert [m.text for m in server.requests[1].messages][-1] == paste
    assert len(server.requests) == 2 and not (cli.dir / "second").exists()


def test_chat_asks_streams_and_survives_esc_and_ctrl_c(cli):
    hanging = threading.Semaphore(0)
    replies = in_turn(call("write", path="a", content="x"), "**Written**", "Still here.")

    def decide(seen):
        if seen.messages[-1].text.endswith("Hang"):
            return hanging.release() or SILENCE
        return replies(seen)

    with ChatServer(decide) as server, terminal(cli, server, "chat") as it:
        it.expect("you>"), it.type("Write it\r")
        assert "context" in it.expect("wants to: write a")
        it.expect("[o]nce"), it.type("o\r")
        assert it.expect("Written", "you>").count("Written") == 1
        for key in ("\x1b", "\x03", None):
            it.type("Hang\r")
            assert hanging.acquire(timeout=60)
            it.type(key) if key else it.process.send_signal(signal.SIGINT)
            it.expect("stopped", "you>")
        it.type("Hello\r"), it.expect("Still here."), it.leave()
    assert (cli.dir / "a").read_text() == "x"
    with terminal(cli, None, "chat", "--continue", PYTHONPROFILEIMPORTTIME="1") as it:
        shown = it.expect("Still here.", "you>")
        assert "prompt_toolkit" in shown and not re.search(r"\| +(openai|anthropic)\b", shown)
        it.leave()


def test_always_answers_the_subagents_that_were_already_asking(cli):
    both = threading.Barrier(2, timeout=60)

    def decide(seen):
        if len(seen.messages) > 1:
            return "Done."
        if seen.messages[0].text == "Go.":
            return together(*[call("task", prompt="Echo.")] * 2)
        both.wait()
        return call("bash", command="echo x >> log")

    with ChatServer(decide) as server, terminal(cli, server, "run", "Go.") as it:
        it.expect("Ctrl-C stops", "[o]nce"), it.type("a\r"), it.expect("session ")
        assert it.process.wait(60) == 0
    assert (cli.dir / "log").read_text() == "x\nx\n"
