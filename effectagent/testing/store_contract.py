"""What the loop relies on in a `Store`, as tests that any implementation can inherit."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import anyio

from effectagent.backends.runtimes.live import open_runtime, run
from effectagent.core.session.fold import fold
from effectagent.domain import (
    AssistantMessage,
    CompactionConfig,
    Image,
    ModelError,
    Policy,
    Profile,
    Record,
    Reply,
    SessionBusy,
    SessionInfo,
    SessionNotFound,
    StoreError,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
    View,
    log,
)
from effectagent.kernel import Do, Effect, Interpreter, Layer, catch, effect, gather, service
from effectagent.services import Store

C = TypeVar("C", bound="StoreContract")
Steps = Do[None, Any]

_store = service(Store)
_POLICY = Policy(CompactionConfig(keep_messages=2), "declared")
_ODD = 'it\'s "q" \\ \\u0000 \0 %s %(x)s $1 ?; DROP TABLE x; -- 汉字 🙂 \u2028\r\n\t '


def _said(id: str, text: str = "Hello.", time: float = 1.0) -> Record:
    return Record(id, log.Prompted(UserMessage(text)), time, 3)


def _new(session: str = "s", *records: Record) -> Steps:
    assert (yield from _store.create(SessionInfo(session, session)))
    yield from _store.append(session, records, 0, None)


def _texts(*texts: str) -> Steps:
    """Session `s`, whose records are named by their positions."""
    yield from _new("s", *(_said(str(n), text) for n, text in enumerate(texts, 1)))


def _ids(session: str = "s") -> Effect[list[str], StoreError]:
    return _store.read(session).map(lambda records: [record.id for record in records])


def _found(query: str, after: int = 0, limit: int = 10) -> Effect[list[str], StoreError]:
    return _store.search("s", query, after, limit)


def _refused(kind: type[StoreError], work: Effect[Any, StoreError]) -> Steps:
    assert isinstance((yield from catch(StoreError)(work)), kind), work


def _program(steps: Callable[[C], Steps]) -> Callable[[C], None]:
    def test(self: C) -> None:
        interpreter = Interpreter(self.open())
        anyio.run(run, effect(steps)(self), interpreter, backend=self.backend).unwrap()

    functools.update_wrapper(test, steps)
    del vars(test)["__wrapped__"]  # Or pytest would take it for a generator.
    return test


class StoreContract(ABC):
    """The tests that every `Store` must pass. Subclass it as `Test...`, and write `open`.

    Attributes:
        backend: The event loop to test on, "asyncio" or "trio".
    """

    backend = "asyncio"  # Or "trio".

    @abstractmethod
    def open(self) -> Layer:
        """A layer that provides your `Store`.

        Each test starts with no data. Layers of one test share their data, as processes would.
        """

    def reopen(self) -> Layer:
        """Like `open`, after every earlier writer has ended without releasing its claims."""
        return self.open()

    @_program
    def test_a_session_is_created_once(self) -> Steps:
        info = SessionInfo("s", "s", None, "Title", "/work", 1.5, 1.5)
        assert (yield from _store.create(info)) is True
        assert (yield from _store.create(SessionInfo("s", "s", title="Other"))) is False
        assert (yield from _store.find("s")) == info
        assert (yield from _store.read("s")) == []
        assert (yield from _store.find("s")).updated == 1.5
        yield from _store.append("s", [_said("a", time=2), _said("b", time=1e9 + 0.123)], 0, None)
        yield from _store.append("s", [_said("a", time=5)], 2, None)
        assert (yield from _store.find("s")).updated == 1e9 + 0.123
        assert [info.updated for info in (yield from _store.sessions())] == [1e9 + 0.123]

    @_program
    def test_sessions_are_listed_by_tree_and_age(self) -> Steps:
        tree = [("z", "z", None), ("Z", "Z", None), ("z/2", "z", "z"), ("z/2/1", "z", "z/2")]
        for id, root, parent in tree:
            yield from _store.create(SessionInfo(id, root, parent))
        yield from _store.append("z", [_said("a")], 0, None)
        for asked, ids in ((None, ["z", "Z"]), ("z", ["z", "z/2", "z/2/1"]), ("%", [])):
            assert [info.id for info in (yield from _store.sessions(asked))] == ids
        below = [SessionInfo(*each) for each in tree[2:]]
        assert (yield from _store.sessions("z"))[1:] == below
        assert (yield from _store.find("z/2/1")) == below[1]

    @_program
    def test_the_newest_sessions_come_in_pages(self) -> Steps:
        for id, created in (("b", 1.0), ("d", 0.1 + 0.2), ("a", 2.0), ("c", 1.0)):
            yield from _store.create(SessionInfo(id, id, created=created))
        yield from _store.create(SessionInfo("a/1", "a", "a", created=3.0))
        pages = [_store.newest(None, 2, at) for at in (None, (1.0, "c"), (0.1 + 0.2, "d"))]
        ids = [[info.id for info in page] for page in (yield from gather(pages))]
        assert ids == [["a", "c"], ["b", "d"], []]
        assert (yield from _store.newest("nobody", 2)) == []

    @_program
    def test_a_long_log_is_written_and_read_whole(self) -> Steps:
        records = [_said(str(n)) for n in range(2500)]
        yield from _new("s")
        assert (yield from _store.append("s", records, 0, None)) == records
        assert (yield from _store.read("s")) == records
        assert (yield from _store.read("s", 1, 2000)) == records[1:2001]

    @_program
    def test_a_missing_session_is_not_found(self) -> Steps:
        yield from _new()
        for id in ("S", "", "s\0", "\udcff", _ODD):
            calls: list[Effect[Any, StoreError]] = [
                _store.find(id),
                _store.claim(id),
                _store.claim(id, True),
                _store.append(id, [_said("a")], 0, None),
                _store.append(id, [], 0, None),
                _store.read(id),
                _store.get(id, "a"),
                _store.search(id, "", 0, 1),
                _store.save(View(SessionInfo(id, id))),
                _store.load(id),
            ]
            for call in calls:
                yield from _refused(SessionNotFound, call)
            yield from _store.release(id, "claim")
            yield from _store.delete(id)
        assert (yield from _store.find("s")).id == "s"

    @_program
    def test_records_are_read_by_position_and_id(self) -> Steps:
        a, b, c = records = [_said(id) for id in "cab"]
        yield from _new("other", _said("x"), _said("a", "Another."))
        yield from _new("s", *records)
        assert (yield from _store.read("s")) == records
        for after, limit, part in ((1, None, [b, c]), (1, 1, [b]), (0, 0, []), (9, 5, [])):
            assert (yield from _store.read("s", after, limit)) == part
        assert (yield from _store.get("s", a.id)) == a
        assert (yield from _store.get("s", b.id, 1)) == b
        for id, after in ((b.id, 2), ("x", 0), ("A", 0), ("a\0", 0), ("\udcff", 0), (_ODD, 0)):
            assert (yield from _store.get("s", id, after)) is None

    @_program
    def test_an_append_gives_what_the_writer_has_not_seen(self) -> Steps:
        a, b, c = map(_said, "abc")
        yield from _new("s", a)
        assert (yield from _store.append("s", [b], 1, None)) == [b]
        assert (yield from _store.append("s", [c], 1, None)) == [b, c]
        assert (yield from _store.append("s", [], 2, None)) == [c]
        assert (yield from _store.append("s", [_said("d")], 4, None)) == []
        assert (yield from _ids()) == list("abcd")

    @_program
    def test_the_first_record_with_an_id_stands(self) -> Steps:
        a, b, c = map(_said, "abc")
        yield from _new("s", a)
        assert (yield from _store.append("s", [a], 0, None)) == [a]
        assert (yield from _store.append("s", [_said("a", "Changed."), b], 1, None)) == [b]
        assert (yield from _store.append("s", [c, _said("c", "Changed.")], 2, None)) == [c]
        assert (yield from _store.read("s", 2)) == [c]
        assert (yield from _store.read("s")) == [a, b, c]

    @_program
    def test_any_text_comes_back_as_it_was(self) -> Steps:
        info = SessionInfo('it\'s "%s" \\ 汉', 'it\'s "%s" \\ 汉', None, _ODD, _ODD)
        call = ToolCall(_ODD, "look", _ODD)
        entries: list[log.Entry] = [
            log.Configured(Profile(prompt=_ODD, compaction=_POLICY)),
            log.Prompted(UserMessage(_ODD * 30_000, (Image("image/png", "iVBORw0KGgo="),))),
            log.Replied(Reply(AssistantMessage(_ODD, (call,)), Usage(1, 2, cost=0.1)), 2),
            log.Returned("1.1", ToolResult(_ODD, "look", _ODD), {_ODD: _ODD}),
            log.Ended(ModelError(_ODD, "quota")),
        ]
        records = [Record(f"{n}{_ODD}", entry, 0.1 + n, n) for n, entry in enumerate(entries)]
        yield from _store.create(info)
        yield from _store.append(info.id, records, 0, None)
        assert (yield from _store.sessions(info.id)) == [info]
        assert (yield from _store.read(info.id)) == records
        assert (yield from _store.get(info.id, records[2].id)) == records[2]
        assert (yield from _store.search(info.id, "汉字", 3, 5)) == [records[3].id]

    @_program
    def test_a_session_has_one_writer(self) -> Steps:
        yield from _new()
        yield from _new("other")
        first = yield from _store.claim("s")
        yield from _refused(SessionBusy, _store.claim("s"))
        elsewhere = yield from _store.claim("other")
        yield from _refused(SessionBusy, _store.append("s", [_said("x")], 0, elsewhere))
        yield from _store.append("s", [_said("a")], 0, first)
        yield from _store.append("s", [_said("b")], 1, None)
        yield from _store.release("s", first)
        yield from _refused(SessionBusy, _store.append("s", [_said("x")], 2, first))
        assert (yield from _store.claim("s")) != first
        assert (yield from _ids()) == ["a", "b"]

    @_program
    def test_a_writer_that_lost_its_claim_changes_nothing(self) -> Steps:
        yield from _new("s", _said("a"))
        lost = yield from _store.claim("s")
        held = yield from _store.claim("s", True)
        for records in ([_said("x"), _said("y")], [_said("a")], []):
            yield from _refused(SessionBusy, _store.append("s", records, 1, lost))
        yield from _store.release("s", lost)
        yield from _refused(SessionBusy, _store.claim("s"))
        yield from _store.append("s", [_said("b")], 1, held)
        assert (yield from _ids()) == ["a", "b"]

    @_program
    def test_one_of_many_rivals_wins(self) -> Steps:
        created = yield from gather([_store.create(SessionInfo("s", "s"))] * 12)
        claims = yield from gather([catch(SessionBusy)(_store.claim("s"))] * 12)
        assert sum(created) == sum(isinstance(claim, str) for claim in claims) == 1

    @_program
    def test_concurrent_appends_stay_whole_and_in_one_order(self) -> Steps:
        yield from _new()
        batches = [[_said(f"{n}-{part}") for part in range(3)] for n in range(20)]
        seen = yield from gather(_store.append("s", batch, 0, None) for batch in batches * 2)
        records = yield from _store.read("s")
        assert len(records) == 60
        assert all(records[at : at + 3] in batches for at in range(0, 60, 3))
        for batch, view in zip(batches * 2, seen, strict=True):
            assert view == records[: len(view)] and len(view) % 3 == 0 and batch[-1] in view
        assert (yield from _store.read("s", 59)) == records[59:]

    def test_a_live_writer_is_respected_and_a_dead_one_replaced(self) -> None:
        async def scenario() -> None:
            async with (
                open_runtime(Interpreter(self.open())) as first,
                open_runtime(Interpreter(self.open())) as second,
            ):
                (await first.run(effect(_new)())).unwrap()
                lost = (await first.run(_store.claim("s"))).unwrap()
                (await second.run(effect(_refused)(SessionBusy, _store.claim("s")))).unwrap()
                held = (await second.run(_store.claim("s", True))).unwrap()
                late = _store.append("s", [_said("x")], 0, lost)
                (await first.run(effect(_refused)(SessionBusy, late))).unwrap()
                (await second.run(_store.append("s", [_said("a")], 0, held))).unwrap()
            async with open_runtime(Interpreter(self.reopen())) as third:
                assert (await third.run(_store.claim("s"))).unwrap() not in (lost, held)
                assert (await third.run(_ids())).unwrap() == ["a"]

        anyio.run(scenario, backend=self.backend)

    @_program
    def test_a_snapshot_is_the_latest_or_nothing(self) -> Steps:
        reply = Reply(AssistantMessage("", (ToolCall("c", "look"),)), Usage(1, 2, cost=0.1))
        configured = log.Configured(Profile(model="m", compaction=_POLICY))
        records = [_said("a", _ODD), Record("b", configured), Record("c", log.Replied(reply, 2))]
        yield from _new("s", *records)
        yield from _new("other")
        assert (yield from _store.load("s")) is None
        for length in (1, 3):
            view = fold(View((yield from _store.find("s"))), records[:length])
            yield from _store.save(view)
            assert (yield from _store.load("s")) in (view, None)
        assert (yield from _store.load("other")) is None

    @_program
    def test_a_deleted_session_leaves_nothing_and_takes_nothing_else(self) -> Steps:
        for session in ("other", "s"):
            yield from _new(session, _said("a", "walrus"))
            assert (yield from _store.search(session, "walrus", 0, 5)) == ["a"]
        claim = yield from _store.claim("s")
        yield from _store.save(View(SessionInfo("s", "s"), 1))
        yield from _store.delete("s")
        yield from _refused(SessionNotFound, _store.read("s"))
        yield from _texts("narwhal")
        yield from _refused(SessionBusy, _store.append("s", [_said("x")], 1, claim))
        assert (yield from _store.claim("s"))
        assert (yield from _store.load("s")) is None
        assert (yield from gather([_ids(), _found("walrus"), _found("narwhal")])) == [
            ["1"],
            [],
            ["1"],
        ]
        assert (yield from _store.search("other", "walrus", 0, 5)) == ["a"]

    @_program
    def test_search_ranks_every_term_first_and_rare_terms_next(self) -> Steps:
        filler = " filler" * 200
        yield from _texts("port a", "harbour a", f"harbour port{filler}", "port b", *"cdefgh")
        assert (yield from _found("Harbour PORT"))[:2] == ["3", "2"]
        assert sorted((yield from _found("harbour port"))) == ["1", "2", "3", "4"]
        assert (yield from _found("harbour port", limit=1)) == ["3"]
        assert (yield from _found("harbour port", after=3, limit=1)) == ["4"]
        assert (yield from _found("harbour")) == ["2", "3"]

    @_program
    def test_search_finds_chinese_identifiers_and_accents(self) -> Steps:
        yield from _texts(
            "数据库密码是蓝色海豚",
            "call parseHttpHeader(MAX_RETRY_COUNT)",
            "Größe ÉTÉ v2.13",
            "据说",
        )
        wanted = {"海豚": "1", "数据库": "1", "蓝": "1", "parseHttpHeader": "2", "header": "2"}
        wanted |= {"max_retry_count": "2", "retry": "2", "été": "3", "GRÖSSE": "3", "v2.13": "3"}
        for query, id in wanted.items():
            assert (yield from _found(query))[:1] == [id], query

    @_program
    def test_a_query_is_only_text(self) -> Steps:
        yield from _texts("apple", "pear", "this or that", "x" * 50_000)
        for query in ('"apple', "apple*", "-apple", "!apple", "terms:apple", "^apple\0", "apple:*"):
            assert (yield from _found(query)) == ["1"], query
        assert sorted((yield from _found("apple NOT pear"))) == ["1", "2"]
        assert (yield from _found("OR")) == ["3"]
        assert (yield from _found("x" * 50_000)) == ["4"]
        many = " ".join(f"w{n}" for n in range(5000))
        for query in ("", " ", '"', "*", "%", "_", "app*", "NEAR(", "\udcff", "{,}", many):
            assert (yield from _found(query)) == [], query

    @_program
    def test_search_keeps_up_and_stays_in_its_session(self) -> Steps:
        yield from _new("other", _said("x", "needle"))
        yield from _texts(*(f"straw number{n}" for n in range(1, 451)))
        assert (yield from gather([_found("needle")] * 3)) == [[]] * 3
        assert (yield from _found("number450"))[0] == "450"
        yield from _store.append("s", [Record("b", log.Began()), _said("n", "needle")], 450, None)
        assert (yield from _found("needle")) == ["n"]

    @_program
    def test_facts_are_kept_once_for_each_workspace(self) -> Steps:
        long = " ".join(str(n**5) for n in range(2000))
        yield from _store.remember("/a", ["one", _ODD, "one"])
        yield from _store.remember(_ODD, ["one", "elsewhere"])
        yield from _store.remember("/a", [long, "one", "One"])
        yield from _store.remember("/a", [])
        assert (yield from _store.facts("/a", 10)) == ["One", long, _ODD, "one"]
        assert (yield from _store.facts("/a", 1)) == ["One"]
        assert (yield from _store.facts(_ODD, 10)) == ["elsewhere", "one"]
        assert (yield from _store.facts("/", 10)) == []

    @_program
    def test_a_forgotten_fact_goes_from_one_workspace(self) -> Steps:
        for workspace in ("/a", "/b"):
            yield from _store.remember(workspace, ["one", _ODD, "One"])
        if error := (yield from catch(StoreError)(_store.forget("/a", [_ODD, "one", "absent"]))):
            assert "`forget` method" in error.message  # A store need not have it.
        else:
            assert (yield from _store.facts("/a", 10)) == ["One"]
        assert (yield from _store.facts("/b", 10)) == ["One", _ODD, "one"]

    def test_facts_outlive_the_process(self) -> None:
        for layer, work, result in (
            (self.open, _store.remember("/a", ["one"]), None),
            (self.reopen, _store.facts("/a", 10), ["one"]),
        ):
            outcome = anyio.run(run, work, Interpreter(layer()), backend=self.backend)
            assert outcome.unwrap() == result
