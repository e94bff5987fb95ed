"""What the soak test's processes do: run seeded sessions, answer their questions and read them."""

import json
import logging
import re
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from secrets import token_hex
from unittest.mock import patch

import anyio
import anyio.to_thread
from attrs import evolve
from returns.result import Failure

from docs.examples.pipeline import review
from effectagent import (
    Agent,
    CompactionConfig,
    Supply,
    ToolContext,
    ask,
    open_runtime,
    run_sync,
    tool,
)
from effectagent.backends import codec
from effectagent.backends.stores import postgres, sqlite  # noqa: F401  Loaded before the forks.
from effectagent.coding.hooks.layer import command_hooks
from effectagent.coding.hooks.running import CommandHook
from effectagent.domain import (
    Paused,
    QuestionClosed,
    SessionBusy,
    SessionNotFound,
    ToolFinished,
    ToolResult,
    UserMessage,
    log,
)
from effectagent.features import following
from effectagent.kernel import Interpreter, around, attempt, provide, service, sleep
from effectagent.layers import approvals, on_event, store, temporal
from effectagent.presets import core, work
from effectagent.services import Loop, Model, Sessions, Store, Tasks, ToolOutput, Tools
from effectagent.testing import FunctionModel, call
from tests.benchmarks.soak.ledger import DOCUMENTS, Ledger, name_of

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


@dataclass
class Balance:
    cents: int


def reply(ledger, request):
    session, last = request.source.session, request.messages[-1]
    sent = re.findall(
        r"(?:request|note|paid) \w[\w:./-]*", " ".join(m.text for m in request.messages)
    )
    first = request.messages[0].text[:80]
    ledger.write("asked", session=session, purpose=request.purpose, sent=sent, first=first)
    if request.purpose != "turn":
        return "Some work was done."
    number = (yield from service(Sessions).view(session)).replies
    yield from sleep(0.01)
    if request.source.agent == "reader":
        return json.dumps({"summary": first.upper()})
    if session.startswith("tour"):
        if request.output_schema:
            return '{"cents": 7}'
        calls = [_call(name, f"{session}:0:{name}") for name in ("erase", "refund")]
        return calls if number == 0 and not isinstance(last, ToolResult) else "Toured."
    names = (script(session)[number:] or [[]])[0]
    calls = [_call(name, f"{session}:{number}:{n}") for n, name in enumerate(names)]
    return calls or f"answer {token_hex(4)}"


def _call(name, token):
    if name == "task":
        background = Random(token).random() < 0.4
        return call(name, description="Pay.", agent="clerk", prompt=token, background=background)
    return call(name, query="ledger") if name == "recall" else call(name, token=token)


def agent_of(ledger, broken):
    async def paying(name, token, context):
        info = context.view.info
        ledger.write("ran", tool=name, token=token, job=info.title if info.parent else None)
        await anyio.sleep(0.1)
        ledger.write("ended", session=token.partition(":")[0], token=token)
        return f"paid {token}"

    @tool(repeatable=broken == "marks")
    async def pay(token: str, context: ToolContext) -> str:
        """Pay."""
        return await paying("pay", token, context)

    async def refund(token: str, context: ToolContext) -> str:
        """Pay back."""
        return await paying("refund", token, context)

    async def erase(token: str, context: ToolContext) -> str:
        """Erase the books. A command hook forbids it."""
        return await paying("erase", token, context)

    @tool(repeatable=True)
    async def look(token: str) -> str:
        """Read the books."""
        return f"{token} is in the ledger. " * 30

    return Agent(
        "soak/model",
        tools=[pay, refund, erase, look],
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

    @around(Tools.run)
    def pretending(inner, call, context):
        if call.name in ("pay", "refund"):
            return ToolOutput(f"paid {json.loads(call.arguments)['token']}")
        return inner.run(call, context)

    @around(Model.complete)
    def mumbling(inner, request):
        return inner.complete(evolve(request, messages=[UserMessage("?")]))

    @around(Tasks.create)
    def doubling(inner, parent, key, agent, prompt, child=None):
        twin = yield from inner.create(parent, f"{key}9", agent, prompt, child)
        yield from attempt(service(Tasks).process(twin))
        return (yield from inner.create(parent, key, agent, prompt, child))

    if broken == "cursors":  # A cursor then forgets that it stands between two events of a record.
        whole = following.Follower.cursor.fget
        forgetful = property(lambda self: re.sub(r"_\d+(?=~|$)", "", whole(self)))
        patch.object(following.Follower, "cursor", forgetful).start()
    layers = {
        "claims": [barging, unfenced],
        "appends": [forgetting],
        "payments": [pretending],
        "requests": [mumbling],
        "subagents": [doubling],
    }
    return Interpreter(*layers.get(broken, []))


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

    async def patiently(self, operation, session, *expected):
        """`do`, once the claim of a process that was killed has lapsed."""
        while isinstance(
            outcome := await self.do(operation, session, SessionBusy, *expected), SessionBusy
        ):
            await anyio.sleep(0.3)
        return outcome

    def expect(self, promise, holds, session, what):
        if not holds:
            self.ledger.write("broke", promise=promise, detail=f"{session}: {what}")

    async def tour(self, session, stage):
        """The other things that people do to a session. After a kill, it repeats the last stage."""
        stages = [self._pause, self._aside, self._intrude, self._approve, self._fork, self._rewind]
        for number in range(stage or 0, len(stages)):
            await stages[number](session, owner_of(session))
            self.ledger.write("staged", session=session, stage=number + 1)

    async def _pause(self, session, owner):
        asking = self.agent.ask("request first", session=session, key="first", owner=owner)
        paused = await self.patiently(asking, session, Paused)
        self.expect("lost", isinstance(paused, Paused), session, f"no pause, but {paused!r}")

    async def _aside(self, session, owner):
        options = {"session": session, "key": "aside", "owner": owner, "output": Balance}
        answer = await self.patiently(
            self.agent.ask("request aside", aside=True, **options), session
        )
        questions = await self.do(self.agent.questions(session, owner=owner), session)
        self.expect("lost", getattr(answer, "value", 0) == Balance(7), session, f"aside {answer!r}")
        self.expect("lost", len(questions) == 1, session, "an aside closed the question")

    async def _intrude(self, session, owner):
        agent, (question,) = self.agent, await self.do(self.agent.questions(session), session)
        for operation in (
            agent.ask("note intruder", session=session, owner="stranger"),
            agent.send(session, "note intruder", owner="stranger"),
            agent.decide(question, "once", owner="stranger"),
            *(
                getattr(agent, name)(session, owner="stranger")
                for name in ("resume", "history", "fork", "rewind", "delete")
            ),
        ):
            outcome = await self.do(operation, session, SessionNotFound)
            self.expect("owners", isinstance(outcome, SessionNotFound), session, repr(outcome))

    async def _approve(self, session, owner):
        for question in await self.do(self.agent.questions(session, owner=owner), session):
            await self.decide(question, owner)
        answer = await self.patiently(self.agent.resume(session, owner=owner), session)
        self.expect("lost", getattr(answer, "text", "") == "Toured.", session, repr(answer))

    async def _texts(self, session, owner):
        said = await self.do(self.agent.history(session, owner=owner), session, SessionNotFound)
        return None if isinstance(said, Exception) else [each.text for each in said]

    async def _fork(self, session, owner):
        texts = await self._texts(session, owner)
        copy = await self.do(self.agent.fork(session, owner=owner), session)
        self.expect("lost", await self._texts(copy, owner) == texts, session, "its fork differs")
        await self.patiently(self.agent.delete(copy, owner=owner), copy)
        self.expect("lost", await self._texts(copy, owner) is None, copy, "it outlived a delete")
        self.expect("lost", await self._texts(session, owner) == texts, session, "a delete took it")

    async def _rewind(self, session, owner):
        if await self._texts(session, owner):
            await self.patiently(self.agent.rewind(session, 1, owner=owner), session)
        self.expect("lost", await self._texts(session, owner) == [], session, "it was not rewound")

    async def review(self, session, _):
        """The manual's pipeline, with a careful person to answer for a step that was cut off."""
        page = Path(self.ledger.path).with_name(session)
        run = review.start(session, DOCUMENTS, str(page), embargo=0.2, owner=owner_of(session))
        while isinstance(outcome := await self.patiently(run, session, Paused), Paused):
            for question in outcome.questions:
                ruling = Supply(True)
                if question.approvable:
                    is_out = page.exists() and page.read_text()
                    ruling = Supply(f"Published in {page}.") if is_out else "once"
                await self.do(review.decide(question, ruling), session, QuestionClosed)
        self.ledger.write("published", session=session, page=page.exists() and page.read_text())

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
    agent, folder = agent_of(ledger, broken), Path(path).parent
    interpreter = core().add(
        store(db),
        provide(Model).value(FunctionModel(partial(reply, ledger))),
        approvals(_pause),
        command_hooks([CommandHook("PreToolUse", "exit 2", folder, "erase")], str(folder), {}),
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
        (await work([agent, review], interpreter, address)).unwrap()

    if address:
        from effectagent.backends.temporal.client import silence_sdk

        silence_sdk()
    # A process that starts while Postgres is down gives up after 2 s, as documented. Start again.
    while "(waited 2 s)" in str(
        met := run_sync(service(Store).facts("", 1), Interpreter(store(db)))
    ):
        pass
    if isinstance(met, Failure):
        ledger.write("failed", session="", error=repr(met.failure()))
    anyio.run(be_app if jobs else be_worker)


async def _pause(question):
    return "pause"
