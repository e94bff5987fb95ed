"""Sessions over a store. Views are cached and caught up, so a step never reads the whole log."""

from collections.abc import Mapping
from contextlib import suppress
from typing import cast

from attrs import Factory, evolve, frozen

from effectagent.core.session.events import events_of
from effectagent.core.session.fold import apply
from effectagent.core.session.reader import PAGE, Reader
from effectagent.core.session.tokens import message_of, overhead, text_of
from effectagent.domain import (
    Event,
    Record,
    SessionBusy,
    SessionInfo,
    SessionNotFound,
    StoreError,
    View,
)
from effectagent.domain.log import Answered, Entry, Granted, Hidden, Prompted, Rewound, Summarized
from effectagent.kernel import Clock, Do, Effect, Entropy, attempt, catch, effect, service, succeed
from effectagent.kernel.fiber import HANDLERS
from effectagent.kernel.handlers import Handlers
from effectagent.services import Events, Project, Sessions, Store, Tokens, holding
from effectagent.services.helpers import main_only

MAX_ID = 200
_EDITS = {Hidden, Rewound, Summarized}
_FROM_OUTSIDE = {Prompted, Answered, Granted}  # These need no claim.
_IDLE_VIEWS = 128
_events, _tokens, _NOW = service(Events), service(Tokens), service(Clock).now()


def id_problem(session: str) -> str | None:
    """Why a new session cannot have this id, if it cannot."""
    if 0 < len(session) <= MAX_ID and session.isprintable():
        return None
    return f"a session id is 1 to {MAX_ID} printable characters, not {session!r:.60}"


@effect
def delete_tree(store: Store, root: str) -> Do[None, StoreError]:
    """The root goes last, so that an interruption leaves nothing unreachable."""
    for info in sorted((yield from store.sessions(root)), key=lambda info: info.parent is None):
        yield from store.delete(info.id)


def unheard(event: Event) -> Effect[None]:
    return succeed(None)


def is_heard(handlers: Handlers) -> bool:
    """Whether any service or layer takes events. They are made only if one does."""
    return handlers.of(_events.emit) is not unheard


def records_of(entries: Mapping[str, Entry], now: float) -> Do[list[Record]]:
    records = []
    for id, entry in entries.items():
        tokens = 0
        if message := message_of(entry):
            tokens = overhead(message) + (yield _tokens.estimate(text_of(message)))
        records.append(Record(id, entry, now, tokens))
    return records


@frozen
class LoggedSessions:
    store: Store
    sessions: Sessions  # Itself, through the interpreter, so that each method can be replaced.
    project: Project
    entropy: Entropy
    _views: dict[str, View] = Factory(dict)
    _claims: dict[str, str] = Factory(dict)
    _unreleased: dict[str, str] = Factory(dict)

    @effect
    def create(
        self, session: str | None = None, *, title: str = "", parent: SessionInfo | None = None
    ) -> Do[str, StoreError]:
        if session is not None and parent is None and (problem := id_problem(session)):
            raise SessionNotFound(problem)
        workspace = parent.workspace if parent else (yield from self.project.environment()).folder
        title = " ".join(title[:400].split())[:80]
        now = yield from _NOW
        while True:
            id = session or (yield from self.entropy.token())
            root, above = (parent.root, parent.id) if parent else (id, None)
            owner = parent.owner if parent else None
            info = SessionInfo(id, root, above, title, workspace, now, now, owner)
            if (yield from self.store.create(info)):
                # Some stores delete a root alone, and a new one must not inherit its subagents.
                for old in (yield from self.store.sessions(id)) if session and not parent else ():
                    if old.parent is not None and old.created <= now:
                        yield from self.store.delete(old.id)
                self._keep(View(info))
                return id
            if session:
                return id

    def _check_cache(self, session: str) -> Do[None, StoreError]:
        """Unless we hold a session, it may have been deleted, and its id used again."""
        known = self._views.get(session)
        if known and known.info != (yield from self.store.find(session)):
            self._views.pop(session, None)

    @effect
    def view(self, session: str) -> Do[View, StoreError]:
        if session not in self._claims:
            yield from self._check_cache(session)
        if (view := self._views.get(session)) is None:
            snapshot = yield from self.store.load(session)
            view = self._keep(snapshot or View((yield from self.store.find(session))))
        if not (records := (yield self.store.read(session, view.length, PAGE))):
            return view
        reader = Reader(view)
        while (yield from reader._take(records)):
            records = yield from self.store.read(session, reader.view.length, PAGE)
        return self._latest(session, reader.view)

    @effect
    def append(self, session: str, entries: Mapping[str, Entry]) -> Do[View, StoreError]:
        records = yield from records_of(entries, (yield _NOW))
        view = self._views.get(session) or (yield from self.view(session))
        kinds = set(map(type, entries.values()))
        claim = None if kinds <= _FROM_OUTSIDE else self._claims.get(session)
        heard = is_heard((yield HANDLERS))
        events: list[Event] = []
        try:
            stored: list[Record] = yield self.store.append(session, records, view.length, claim)
        except SessionBusy:
            if claim in (None, self._claims.get(session)):
                raise
            return (yield from self.append(session, entries))  # A run beside it has just ended.
        if Rewound in kinds or stored != records:  # Someone else may have rewound.
            for moment in (yield from Reader(view)._take(stored)):
                view = moment.after
                if heard and moment.record.id in entries:  # Other writers report their own.
                    events += moment.events
        else:
            for record in stored:
                before, view = view, apply(view, record)
                if heard:
                    events += events_of(before, record, view)
        view = self._latest(session, view)
        if not kinds.isdisjoint(_EDITS):
            yield from attempt(self.store.save(view))  # Without it, loading is only slower.
        for event in events:
            yield from _events.emit(event)
        return view

    def _latest(self, session: str, view: View) -> View:
        """Keep `view`, unless a sibling has folded further."""
        if (known := self._views.get(session)) is None:
            return self._keep(view)
        if known.length < view.length:
            known = self._views[session] = view
        return known

    def _keep(self, view: View) -> View:
        self._views[view.info.id] = view
        if len(self._views) > 2 * (_IDLE_VIEWS + len(self._claims)):
            for id in [id for id in self._views if id not in self._claims][:-_IDLE_VIEWS]:
                del self._views[id]
        return view

    @effect
    def claim(self, session: str, *, force: bool = False) -> Do[None, StoreError]:
        if stale := self._unreleased.get(session):
            yield from self.store.release(session, stale)
            self._unreleased.pop(session, None)
        yield from self._check_cache(session)
        self._claims[session] = yield from self.store.claim(session, force)

    @effect
    def release(self, session: str) -> Do[None]:
        if claim := self._claims.pop(session, None):
            self._unreleased[session] = claim  # Should this fail, the next claim tries again.
            with suppress(StoreError):
                yield from cast("Effect[None]", self.store.release(session, claim))
                self._unreleased.pop(session, None)

    @effect
    def fork(self, session: str) -> Do[str, StoreError]:
        source = yield from self.store.find(session)
        yield from main_only(source)
        now, copy = (yield from _NOW), session
        while not (yield from self.store.create(evolve(source, id=copy, root=copy, created=now))):
            copy = yield from self.entropy.token()
        # The root's log comes last and at once, so that half a fork is plainly empty.
        tree = yield from self.store.sessions(session)
        for info in sorted(tree, key=lambda info: info.parent is None):
            id = copy + info.id.removeprefix(session)
            if info.parent is not None:
                parent = copy + info.parent.removeprefix(session)
                yield from self.store.create(evolve(info, id=id, root=copy, parent=parent))
            records = yield from self.store.read(info.id)
            yield from self.store.append(id, records, len(records), None)
            yield from self.store.save((yield from self.view(id)))
        return copy

    @effect
    def prune(self, older_than: float, *, dry_run: bool = False) -> Do[list[str], StoreError]:
        cutoff = (yield from _NOW) - older_than
        gone = []
        for info in (yield from self.store.sessions()):
            if max(info.created, info.updated) <= cutoff:  # A fork's entries are older than it.
                removal = holding(self.sessions, info.id, self._remove(info.id, dry_run))
                if (yield from catch(SessionBusy)(removal)) is True:
                    gone.append(info.id)
        return gone

    @effect
    def _remove(self, root: str, dry_run: bool) -> Do[bool, StoreError]:
        view = yield from self.sessions.view(root)
        if view.status != "done" and not view.is_emptied:
            return False
        if not dry_run:
            yield from delete_tree(self.store, root)
        return True
