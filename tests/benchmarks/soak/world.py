"""What the soak test's processes do: run seeded sessions, answer their questions and read them."""

import json
import logging
from contextlib import aclosing
from random import Random
from secrets import token_hex
from unittest.mock import patch

import anyio
import anyio.to_thread
from returns.result import Failure

from effectagent import Agent, CompactionConfig, ask, open_runtime, tool
from effectagent.backends import codec
from effectagent.domain import (
    Paused,
    QuestionClosed,
    SessionBusy,
    SessionNotFound,
    ToolFinished,
    log,
)
from effectagent.features.following import follower as following
from effectagent.features.following.cursors import Mark
from effectagent.kernel import Interpreter, around, provide, service, sleep
from effectagent.layers import approvals, on_event, store, temporal
from effectagent.presets import core, work
from effectagent.services import Loop, Model, Sessions, Store
from effectagent.testing import FunctionModel, call
from tests.benchmarks.soak.ledger import Ledger, name_of

LOST_AFTER = 5
codec.decode_entry(codec.encode_entry(log.Began()))  # So that no fork builds the codec again.


def script(session):
    """The tools that each reply calls. A reply that calls none ends a turn."""
    chance = Random(session)
    if "/" in session:
        return [[chance.choice(["pay", "pay", "refund"])], []]
    replies = [["pay"], ["look", "pay"], ["look"], ["recall"]]
    replies += [["refund", "pay"]] * (chance.random() < 0.4)
    replies += [["task"] * chance.choice([1, 1, 2])] * (chance.random() < 0.3)
    replies += [[]] * (chance.random() < 0.2)
    chance.shuffle(replies)
    return [*replies, []]


def reply(request):
    if request.purpose != "turn":
        return "Some work was done."
    session = request.source.session
    number = (yield from service(Sessions).view(session)).replies
    yield from sleep(0.01)
    names = (script(session)[number:] or [[]])[0]
    calls = [_call(name, f"{session}:{number}:{n}") for n, name in enumerate(names)]
    return calls or f"answer {token_hex(4)}"


def _call(name, token):
    if name == "task":
        background = Random(token).random() < 0.4
        return call(name, description="Pay.", agent="clerk", prompt=token, background=background)
    return call(name, query="ledger") if name == "recall" else call(name, token=token)


def agent_of(ledger, broken):
    async def paying(name, token):
        ledger.write("ran", tool=name, token=token)
        await anyio.sleep(0.1)
        ledger.write("ended", session=token.partition(":")[0], token=token)
        return f"paid {token}"

    @tool(repeatable=broken == "marks")
    async def pay(token: str) -> str:
        """Pay."""
        return await paying("pay", token)

    async def refund(token: str) -> str:
        """Pay back."""
        return await paying("refund", token)

    @tool(repeatable=True)
    async def look(token: str) -> str:
        """Read the books."""
        return f"{token} is in the ledger. " * 30

    return Agent(
        "soak/model",
        tools=[pay, refund, look],
        subagents=[Agent(name="clerk", description="Pays.", tools=[pay, refund])],
        permissions=[ask("refund")],
        compaction=CompactionConfig(trigger_messages=9, keep_messages=2),
    )


def witnesses(ledger):
    @around(Loop.step)
    def stepping(inner, session):
        ledger.write("entered", session=session)
        try:
            return (yield from inner.step(session))
        finally:
            ledger.write("left", session=session)

    @around(Store.append)
    def writing(inner, session, records, after, claim):
        seen = yield from inner.append(session, records, after, claim)
        ids = [record.id for record in seen]
        if claim and records and records[-1].id in ids:
            ledger.write(
                "wrote", session=session, claim=claim, end=after + ids.index(records[-1].id)
            )
        return seen

    def hearing(event):
        if isinstance(event, ToolFinished):
            ledger.write("result", session=event.source.session, text=event.result.text[:80])

    return Interpreter(stepping, writing, on_event(hearing))


def sabotage(broken):
    """Take one guard away. `marks` is in `agent_of`, where a payment is said to be repeatable."""

    @around(Store.claim)
    def barging(inner, session, force=False):
        return inner.claim(session, True)

    @around(Store.append)
    def unfenced(inner, session, records, after, claim):
        return inner.append(session, records, after, None)

    @around(Store.append)
    def forgetting(inner, session, records, after, claim):
        is_note = [r for r in records if getattr(r.entry, "message", None)] and claim is None
        return inner.append(session, [] if is_note else records, after, claim)

    if broken == "cursors":  # A cursor then forgets that it stands between two events of a record.
        patch.object(following, "Mark", lambda records, _: Mark(records, 0)).start()
    return Interpreter(*{"claims": [barging, unfenced], "appends": [forgetting]}.get(broken, []))


class App:
    """One server of an application. It keeps nothing, so any other can go on with its sessions."""

    def __init__(self, runtime, agent, ledger):
        self.runtime, self.agent, self.ledger = runtime, agent, ledger

    async def do(self, operation, session, *expected):
        """The value, or the failure. One that is not expected goes in the ledger."""
        return self.checked(await self.runtime.run(operation), session, *expected)

    def checked(self, result, session, *expected):
        if not isinstance(result, Failure):
            return result.unwrap()
        if not isinstance(error := result.failure(), expected):
            self.ledger.write("failed", session=session, error=repr(error))
        return error

    async def view(self, session):
        view = await self.do(service(Sessions).view(session), session, SessionNotFound)
        return None if isinstance(view, Exception) or not view.length else view

    async def drive(self, session, _):
        owner = owner_of(session)
        while not is_finished(view := await self.view(session)):
            text = f"request {token_hex(4)}"
            if asking := view is None or view.status == "done":
                operation = self.agent.ask(text, session=session, owner=owner)
            else:
                operation = self.agent.resume(session, owner=owner)
            run = self.checked(await self.runtime.start(operation), session, SessionBusy)
            if isinstance(run, Exception):
                await anyio.sleep(0.3)
                continue
            if asking:
                self.ledger.write("said", session=session, text=text)
                await self.interject(session, owner)
            outcome = self.checked(await run.result(), session, Paused)
            if isinstance(outcome, Paused):
                for question in outcome.questions:
                    await self.decide(question, owner)
            elif not isinstance(outcome, Exception):
                self.ledger.write("answered", session=session, text=outcome.text)

    async def interject(self, session, owner):
        if (chance := Random(f"note {session}")).random() < 0.4:
            await anyio.sleep(chance.random() / 3)
            text = f"note {token_hex(4)}"
            sent = await self.do(self.agent.send(session, text, owner=owner), session)
            if not isinstance(sent, Exception):
                self.ledger.write("said", session=session, text=text)

    async def decide(self, question, owner):
        token = json.loads(question.call.arguments)["token"]
        decision = "once" if Random(token).random() < 0.7 else "no"
        self.ledger.write("deciding", token=token, decision=decision)
        deciding = self.agent.decide(question, decision, owner=owner)
        if not isinstance(await self.do(deciding, question.session, QuestionClosed), Exception):
            self.ledger.write("decided", session=question.session, key=question.key)

    async def read(self, session, cursor):
        """Follow a session to its end, and hang up now and then."""
        chance = Random(f"reader {session} {cursor}")
        while await self.view(session) is None:
            await anyio.sleep(0.2)
        while True:
            events = self.runtime.events(session, after=cursor, owner=owner_of(session))
            async with aclosing(events):
                async for event in events:
                    if event.position:
                        cursor = heard(self.ledger, event)
                        if chance.random() < 0.1:
                            break
                else:
                    if is_finished(await self.view(session)):
                        return
                    await anyio.sleep(0.2)


def heard(ledger, event):
    ledger.write("heard", session=event.source.root, event=name_of(event), cursor=event.cursor)
    return event.cursor


def owner_of(session):
    return f"tenant{Random(session).randrange(20)}"


def is_finished(view):
    return bool(view) and view.status == "done" and view.replies >= len(script(view.info.id))


def serve(jobs, path, db, address, broken):
    """A process: an app if it is given `jobs`, and otherwise a worker of Temporal."""
    logging.disable(logging.WARNING)
    ledger = Ledger(path)
    agent = agent_of(ledger, broken)
    interpreter = core().add(
        store(db),
        provide(Model).value(FunctionModel(reply)),
        approvals(_pause),
        sabotage(broken),
        witnesses(ledger),
    )

    async def carry_out(app, number, kind, session, cursor):
        await getattr(app, kind)(session, cursor)
        ledger.write("done", job=number)

    async def be_app():
        layers = [temporal(address, lost_after=LOST_AFTER)] if address else []
        async with open_runtime(interpreter.add(*layers)) as rt, anyio.create_task_group() as group:
            while True:
                job = await anyio.to_thread.run_sync(jobs.recv, abandon_on_cancel=True)
                group.start_soon(carry_out, App(rt, agent, ledger), *job)

    async def be_worker():
        (await work(agent, interpreter, address)).unwrap()

    if address:
        from effectagent.backends.temporal.client import silence_sdk

        silence_sdk()
    anyio.run(be_app if jobs else be_worker)


async def _pause(question):
    return "pause"
