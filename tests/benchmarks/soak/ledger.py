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

DOCUMENTS = [f"doc{n}" for n in range(7)]
_UNKNOWN = ("Interrupted:", "Not finished:")  # A fault cut the call off, or a new prompt closed it.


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
    yield from (("unpaid", detail) for detail in _unpaid(by_kind, logs))
    yield from (("unsent", detail) for detail in _unsent(by_kind, logs))
    yield from _reviews(by_kind, logs)
    yield from ((line["promise"], line["detail"]) for line in by_kind["broke"])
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
    for job, times in Counter(line["job"] for line in by_kind["ran"]).items():
        if job and times > 1:
            yield f"subagents paid {times} times for the job {job}"


def outcomes(logs):
    """The name, the arguments and the result's text of every call that a model made."""
    for session in logs:
        results = {e.result.call_id: e.result.text for e in _entries(logs, session, log.Returned)}
        for entry in _entries(logs, session, log.Replied):
            for call in entry.reply.message.calls:
                yield call.name, json.loads(call.arguments), results.get(call.id, "no result")


def _unpaid(by_kind, logs):
    """A payment that was asked for is made, unless it is refused or the model is told otherwise."""
    made = {line["token"] for line in by_kind["ended"]}
    refused = {line["token"] for line in by_kind["deciding"] if line["decision"] == "no"}
    jobs, asked = {info.title for info, _ in logs.values() if info.parent}, 0
    for name, arguments, text in outcomes(logs):
        if name == "task" and arguments["prompt"] not in jobs and not text.startswith(_UNKNOWN):
            yield f"no subagent got the job {arguments['prompt']}: {text}"
        if name in ("pay", "refund") and (token := arguments["token"]) not in refused:
            asked += 1
            if not (text.startswith(_UNKNOWN) or (token in made and text == f"paid {token}")):
                yield f"{token} was not paid, and the model was told: {text}"
    if len(made) * 2 <= asked or not asked:
        yield f"only {len(made)} of {asked} payments were made"


def _unsent(by_kind, logs):
    """Each request holds its task, and the model reads every message and every payment's result."""
    read = defaultdict(set)
    for line in by_kind["asked"]:
        session, sent = line["session"], line["sent"]
        read[session].update(sent)
        if line["purpose"] == "turn" and "/" in session:
            if line["first"] != logs[session][0].title:
                yield f"a request of {session} starts with {line['first']}"
        elif line["purpose"] == "turn" and not any(e.startswith(("request", "note")) for e in sent):
            yield f"a request of {session} lacks its task"
    due = [(line["session"], line["text"]) for line in by_kind["said"]]
    due += [(e["session"], e["text"]) for e in by_kind["result"] if e["text"].startswith("paid ")]
    for session, text in due:
        # A message that comes as the last answer is stored waits for a resume that nobody makes.
        records = logs[session][1]
        seen = [0, *(entry.seen for entry in _entries(logs, session, log.Replied))][-1]
        waits = any(text in repr(each.entry) for each in records[seen:])
        if text not in read[session] and not waits:
            yield f"the model of {session} was never sent {text}"


def _reviews(by_kind, logs):
    for line in by_kind["published"]:
        session = line["session"]
        if line["page"] != "".join(f"{each.upper()}\n" for each in DOCUMENTS):
            yield "twice" if line["page"] else "lost", f"{session} published {line['page']!r}"
        below = [id for id, (info, _) in logs.items() if info.parent == session]
        if (read := sum(len(_entries(logs, id, log.Replied)) for id in below)) != len(DOCUMENTS):
            yield "twice", f"{session} read {read} documents"


def _unapproved(by_kind, logs):
    approved = {line["token"] for line in by_kind["deciding"] if line["decision"] == "once"}
    for line in by_kind["ran"]:
        if line["tool"] != "pay" and line["token"] not in approved:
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
        if not session.startswith("s"):  # Nobody follows a tour or a workflow.
            continue
        view, stored = View(info), []
        for record in records:
            before, view = view, apply(view, record)
            stored += map(name_of, events_of(before, record, view))
        if heard[session] != stored:
            yield f"the reader of {session} got {len(heard[session])} events of {len(stored)}"
