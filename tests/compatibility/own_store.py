"""A user's own `Store`, written against version 0.1.0. It keeps only text, field by field."""

import json
from collections import Counter

from effectagent.domain import Record, SessionBusy, SessionInfo, SessionNotFound
from effectagent.kernel import effect, fail, succeed
from effectagent.presets import decode_entry, encode_entry
from effectagent.rules import searchable, terms


class TextStore:
    def __init__(self):
        self.infos, self.rows, self.claims, self.known, self.serial = {}, {}, {}, {}, 0

    def _missing(self, session):
        return fail(SessionNotFound(f"there is no session {session}"))

    def _info(self, session):
        rows = self.rows[session]
        fields = json.loads(self.infos[session])
        return SessionInfo(*fields, updated=rows[-1][2] if rows else fields[-1])

    def _records(self, session, after):
        rows = self.rows[session][after:]
        return [Record(id, decode_entry(text), time, tokens) for id, text, time, tokens in rows]

    @effect
    def create(self, info):
        if info.id in self.infos:
            return False
        fields = [info.id, info.root, info.parent, info.title, info.workspace, info.created]
        self.infos[info.id], self.rows[info.id] = json.dumps(fields), []
        return True

    @effect
    def find(self, session):
        return self._info(session) if session in self.infos else self._missing(session)

    @effect
    def sessions(self, root=None):
        infos = map(self._info, self.infos)
        return [i for i in infos if (i.parent is None if root is None else i.root == root)]

    @effect
    def claim(self, session, force=False):
        if session not in self.infos:
            return self._missing(session)
        if session in self.claims and not force:
            return fail(SessionBusy(f"{session} is busy"))
        self.serial += 1
        self.claims[session] = str(self.serial)
        return self.claims[session]

    @effect
    def release(self, session, claim):
        if self.claims.get(session) == claim:
            del self.claims[session]

    @effect
    def append(self, session, records, after, claim):
        if session not in self.infos:
            return self._missing(session)
        if claim is not None and claim != self.claims.get(session):
            return fail(SessionBusy(f"{session} is busy"))
        rows = self.rows[session]
        for record in records:
            if all(row[0] != record.id for row in rows):
                rows.append((record.id, encode_entry(record.entry), record.time, record.tokens))
        return self._records(session, after)

    @effect
    def read(self, session, after=0, limit=None):
        if session not in self.infos:
            return self._missing(session)
        return self._records(session, after)[:limit]

    @effect
    def get(self, session, id, after=0):
        records = yield from self.read(session, after)
        return next((record for record in records if record.id == id), None)

    @effect
    def search(self, session, query, after, limit):
        wanted, records = set(terms(query)), (yield from self.read(session, after))
        hits = {record.id: wanted & set(terms(searchable(record.entry))) for record in records}
        spread = Counter(term for found in hits.values() for term in found)
        scores = {
            id: sum(1 / spread[term] for term in found) for id, found in hits.items() if found
        }
        return sorted(scores, key=lambda id: (hits[id] != wanted, -scores[id]))[:limit]

    def save(self, view):
        return self.find(view.info.id).map(lambda _: None)

    def load(self, session):
        return self.find(session).map(lambda _: None)

    @effect
    def delete(self, session):
        for table in (self.infos, self.rows, self.claims):
            table.pop(session, None)

    @effect
    def remember(self, workspace, facts):
        self.known.setdefault(workspace, {}).update(dict.fromkeys(facts))

    def facts(self, workspace, limit):
        return succeed(list(reversed(self.known.get(workspace, {})))[:limit])
