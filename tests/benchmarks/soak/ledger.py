"""The outside ledger, and the promises that are checked against it.

Every process appends a line of JSON when it does something, or is told that something is stored.
The file is no part of the store, and the system keeps its lines in the order of the writes.
"""

import json
import os
from collections import Counter, defaultdict
from itertools import groupby

from effectagent.core.session.events import events_of
from effectagent.core.session.fold import apply
from effectagent.domain import View, log


class Ledger:
    def __init__(self, path):
        self.path, self.lines = path, []
        self._file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT)
        self._read = 0

    def write(self, kind, **facts):
        # It starts a line too, in case a kill cut the one before it short.
        os.write(
            self._file, f"\n{json.dumps({'kind': kind, 'pid': os.getpid()} | facts)}\n".encode()
        )

    def news(self):
        """The whole lines that have come since the last call."""
        text = os.pread(self._file, 1 << 24, self._read).rpartition(b"\n")[0]
        self._read += len(text)
        lines = [json.loads(line) for line in text.split(b"\n") if line.endswith(b"}")]
        self.lines += lines
        return lines


def name_of(event):
    return [event.source.session, event.position, type(event).__name__]


def violations(lines, logs, forced):
    """Each broken promise, with a detail. `logs` has the info and records of every session."""
    by_kind = defaultdict(list)
    for line in lines:
        by_kind[line["kind"]].append(line)
    yield from (("lost", detail) for detail in _lost(by_kind, logs))
    yield from (("lost", detail) for detail in _dropped_results(lines, logs))
    yield from (("twice", detail) for detail in _repeated(by_kind))
    yield from (("unapproved", detail) for detail in _unapproved(by_kind, logs))
    yield from (("writers", detail) for detail in _interleaved(by_kind))
    if not forced:  # Temporal may give up on a slow worker, which then only must not write.
        yield from (("writers", detail) for detail in _overlapping(lines))
    yield from (("readers", detail) for detail in _misread(by_kind, logs))
    yield from (("failed", f"{line['session']}: {line['error']}") for line in by_kind["failed"])


def _entries(logs, session, kind):
    return [record.entry for record in logs[session][1] if isinstance(record.entry, kind)]


def _lost(by_kind, logs):
    for line in by_kind["said"]:
        texts = [entry.message.text for entry in _entries(logs, line["session"], log.Prompted)]
        if (times := texts.count(line["text"])) != 1:
            yield f"{line['session']} has the message {line['text']} {times} times"
    for line in by_kind["decided"]:
        if line["key"] not in [e.key for e in _entries(logs, line["session"], log.Answered)]:
            yield f"{line['session']} lacks the decision on {line['key']}"
    for line in by_kind["result"]:
        results = [entry.result for entry in _entries(logs, line["session"], log.Returned)]
        if line["text"] not in [result.text[:80] for result in results]:
            yield f"{line['session']} lacks the result {line['text']}"
    for line in by_kind["answered"]:
        replies = _entries(logs, line["session"], log.Replied)
        if line["text"] not in [entry.reply.message.text for entry in replies]:
            yield f"{line['session']} lacks the answer {line['text']}"


def _dropped_results(lines, logs):
    """A call that ended may lose its result only if its process died within that very step."""
    unstored = defaultdict(list)
    for line in lines:
        if line["kind"] == "ended":
            results = _entries(logs, line["session"], log.Returned)
            if not any(entry.result.text == f"paid {line['token']}" for entry in results):
                unstored[line["pid"], line["session"]].append(line["token"])
        elif line["kind"] == "left":
            for token in unstored.pop((line["pid"], line["session"]), ()):
                yield f"a live process lost the result of {token}"


def _repeated(by_kind):
    for token, times in Counter(line["token"] for line in by_kind["ran"]).items():
        if times > 1:
            yield f"{token} ran {times} times"


def _unapproved(by_kind, logs):
    approved = {line["token"] for line in by_kind["deciding"] if line["decision"] == "once"}
    for line in by_kind["ran"]:
        if line["tool"] == "refund" and line["token"] not in approved:
            yield f"{line['token']} ran with no approval"


def _interleaved(by_kind):
    """In the order of a log, a claim never comes back once another has written."""
    writes = sorted((line["session"], line["end"], line["claim"]) for line in by_kind["wrote"])
    turns = Counter(turn for turn, _ in groupby((session, claim) for session, _, claim in writes))
    yield from (f"two writers took turns in {turn[0]}" for turn, n in turns.items() if n > 1)


def _overlapping(lines):
    stepping, dead = defaultdict(list), set()
    for line in lines:
        if line["kind"] == "killing":
            dead.add(line["victim"])
        elif line["kind"] == "entered":
            if set(stepping[line["session"]]) - dead:
                yield f"two live processes stepped {line['session']} at once"
            stepping[line["session"]].append(line["pid"])
        elif line["kind"] == "left":
            stepping[line["session"]].remove(line["pid"])


def _misread(by_kind, logs):
    heard = defaultdict(list)
    for line in by_kind["heard"]:
        heard[line["event"][0]].append(line["event"])
    for session, (info, records) in logs.items():
        view, stored = View(info), []
        for record in records:
            before, view = view, apply(view, record)
            stored += map(name_of, events_of(before, record, view))
        if heard[session] != stored:
            yield f"the reader of {session} got {len(heard[session])} events of {len(stored)}"
