"""Names for calls that are the same in every run, unlike session ids and the order of time.

So concurrent work replays in any order. A subagent or a workflow is not a call: it runs again,
from its own recorded calls.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from attrs import Factory, define, evolve

from effectagent.domain import View
from effectagent.features.replay.tape import Exchange
from effectagent.features.tool_search import FINDER
from effectagent.kernel import Call, Do, Effect, Layer, around, at_top, effect, service
from effectagent.services import Approval, Catalog, Model, Sessions, Steps, Tools

TAPED = Model, Tools, Steps, Approval
MCP = "MCP servers"
_KINDS = {"complete": "reply", "needs": "accesses", "run": "output", "ask": "decision"}
_sessions = service(Sessions)


def kind_of(call: Call) -> Any:
    return "step" if call.service is Steps else _KINDS.get(call.method, call.method)


@define
class Places:
    name_root: Callable[[Exchange], str]  # Takes all that tells a session from the others.
    task: Callable[[], str | None]  # Names the user's asyncio task that is running.
    _roots: dict[str, str] = Factory(dict)
    _made: dict[str, Exchange] = Factory(dict)

    def layer(self) -> Layer:
        @effect
        def noted(place: str | None, create: Effect[str, Any]) -> Do[str, Any]:
            steady = re.sub(r"\d+x", "x", place or "")  # That number says who came first.
            made = Exchange("session", "", place=steady, task=self.task())
            self._made.setdefault(session := (yield from create), made)
            return session

        @around(Sessions.create)
        def creating(inner: Sessions, *args: Any, **kwargs: Any) -> Effect[str, Any]:
            return at_top(lambda place: noted(place, inner.create(*args, **kwargs)))

        return creating

    def of(self, call: Call) -> Do[str | None, Any]:
        """None for a call that is not recorded."""
        given, kind = call.arguments, kind_of(call)
        if kind == "info":
            return str(given["model"])
        if kind == "reply":
            source, what = given["request"].source, given["request"].purpose
            session, root = source.session, source.root
        elif kind == "decision":
            session, what = given["question"].session, given["question"].key
            root = (yield from _sessions.view(session)).info.root
        elif kind in ("accesses", "output", "step"):
            view, name = given["context"].view, given["call"].name
            spec = view.briefing.by_name.get(name)
            if spec and (spec.delegates or spec.nests or spec == FINDER):
                return None  # A search runs again too, since it loads what it finds.
            tool = (yield from service(Catalog).tools()).get(name)
            if tool and hasattr(tool.function, "is_workflow") and kind != "step":
                return None
            session, root, what = view.info.id, view.info.root, f"{given['context'].key} {name}"
        else:
            return None
        if root not in self._roots:
            first = (yield from _sessions.view(root)).history[:1] if root else ()
            made = self._made.get(root, Exchange("session", "", place=""))
            made = evolve(made, given="".join(item.message.text for item in first))
            self._roots[root] = self._roots.get(root) or self.name_root(made)
        return f"{self._roots[root]}{session.removeprefix(root)} {what}"

    def of_session(self, view: View) -> str:
        """A session in which nothing is recorded goes by its id."""
        root = view.info.root
        return self._roots.get(root, root) + view.info.id.removeprefix(root)

    def session(self, name: str) -> str:
        """The id that `of_session` has named."""
        top, slash, below = name.partition("/")
        return next((id for id, at in self._roots.items() if at == top), top) + slash + below

    def of_jobs(self, view: View) -> str:
        """A replay has no time, so a job starts and ends after the same reply as it did."""
        return f"{self.of_session(view)} after reply {view.replies}"


def claiming(tape: Sequence[Exchange], mask: Callable[[str], str]) -> Callable[[Exchange], str]:
    """Gives each new session the recorded one that is most like it."""

    def likenesses(session: Exchange) -> list[object]:
        said, place = mask(session.given or ""), session.place
        return [(said, place, session.task), (said, place), (said,), (None, place), ()]

    left = {each.at: each for each in tape if each.kind == "session"}
    for each in tape:  # Format 1 has only the first request.
        if (name := re.match(r"session \d+", each.at)) and name[0] not in left:
            said = each.request.messages[0].text if each.request and each.request.messages else ""
            left[name[0]] = Exchange("session", name[0], given=said)
    alike: dict[object, deque[str]] = defaultdict(deque)
    for at, each in left.items():
        for key in likenesses(each):
            alike[key].append(at)

    def claim(session: Exchange) -> str:
        for key in likenesses(session):
            while alike[key]:
                if left.pop(at := alike[key].popleft(), None):
                    return at
        return "one more session"

    return claim
