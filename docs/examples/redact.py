"""A layer that keeps e-mail addresses from the model and from the store. Needs no key."""

import re
from collections.abc import Mapping

from attrs import evolve

from effectagent import Agent, around, run_pure
from effectagent.domain import SessionInfo, StoreError, View
from effectagent.domain.log import Entry, Prompted, Returned
from effectagent.kernel import Effect, Interpreter, service
from effectagent.services import Sessions, Store
from effectagent.testing import ScriptedModel, call, doubles


def redact(text: str) -> str:
    return re.sub(r"[\w.+-]+@[\w-]+(\.[\w-]+)+", "[e-mail]", text)


def redacted(entry: Entry) -> Entry:
    if isinstance(entry, Prompted):
        return Prompted(evolve(entry.message, text=redact(entry.message.text)))
    if isinstance(entry, Returned):
        return evolve(entry, result=evolve(entry.result, text=redact(entry.result.text)))
    return entry


@around(Sessions.append)
def in_entries(
    inner: Sessions, session: str, entries: Mapping[str, Entry]
) -> Effect[View, StoreError]:
    """The model sees only what the log holds, so one hook covers both."""
    return inner.append(session, {id: redacted(entry) for id, entry in entries.items()})


@around(Sessions.create)
def in_titles(
    inner: Sessions,
    session: str | None = None,
    *,
    title: str = "",
    parent: SessionInfo | None = None,
) -> Effect[str, StoreError]:
    """A session's title is the start of its first prompt."""
    return inner.create(session, title=redact(title), parent=parent)


redaction = Interpreter(in_entries, in_titles)


def customer(order: int) -> str:
    """Find who placed an order."""
    return f"Order {order} is from buyer@example.com."


model = ScriptedModel(call("customer", order=7), "It is the same person.")
interpreter = doubles(model).add(redaction)
ask = Agent(tools=[customer]).ask("Did buyer@example.com place order 7?", session="s")
assert run_pure(ask, interpreter).unwrap().text == "It is the same person."

stored = run_pure(service(Store).read("s"), interpreter).unwrap()
info = run_pure(service(Store).find("s"), interpreter).unwrap()
assert "@example" not in f"{model.requests} {stored} {info}"
print(info.title, model.requests[-1].messages[-1].text)
