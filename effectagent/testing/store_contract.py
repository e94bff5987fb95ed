"""What the loop relies on in a `Store`, as tests that any implementation can inherit."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import anyio

from effectagent import CompactionConfig, Reader, open_runtime, run
from effectagent.domain import Policy, Profile, Record, Reply, SessionInfo, Usage, View, log
from effectagent.domain.errors import ModelError, SessionBusy, SessionNotFound, StoreError
from effectagent.domain.messages import AssistantMessage, Image, ToolCall, ToolResult, UserMessage
from effectagent.kernel import Effect, Interpreter, Layer, catch, effect, gather, service
from effectagent.services import Store

_store = service(Store)
_POLICY = Policy(CompactionConfig(keep_messages=2), "declared")
_ODD = 'it\'s "q" \\ \\u0000 \0 %s %(x)s $1 ?; DROP TABLE x; -- 汉字 🙂 \u2028\r\n\t '


def _said(id: str, text: str = "Hello.", time: float = 1.0) -> Record:
    return Record(id, log.Prompted(UserMessage(text)), time, 3)


async def _new(session: str = "s", *records: Record) -> None:
    assert await _store.create(SessionInfo(session, session))
    await _store.append(session, records, 0, None)


async def _texts(*texts: str) -> None:
    """Session `s`, whose records are named by their positions."""
    await _new("s", *(_said(str(n), text) for n, text in enumerate(texts, 1)))


def _ids() -> Effect[list[str], StoreError]:
    return _store.read("s").map(lambda records: [record.id for record in records])


def _found(query: str, after: int = 0, limit: int = 10) -> Effect[list[str], StoreError]:
    return _store.search("s", query, after, limit)


@effect
async def _refused(kind: type[StoreError], *works: Effect[Any, StoreError]) -> None:
    for work in works:
        assert isinstance(await catch(StoreError)(work), kind), work


class StoreContract(ABC):
    """The tests that every `Store` must pass. Subclass it as `Test...`, and write `open`.

    Attributes:
        backend: The event loop to test on, "asyncio" or "trio".
    """

    backend = "asyncio"

    @abstractmethod
    def open(self) -> Layer:
        """A layer that provides your `Store`.

        Each test starts with no data. Layers of one test share their data, as processes would.
        """

    def reopen(self) -> Layer:
        """Like `open`, after every earlier writer has ended without releasing its claims."""
        return self.open()

    def _run(self, work: Effect[Any, Any], layer: Layer) -> Any:
        return anyio.run(run, work, Interpreter(layer), backend=self.backend).unwrap()

    async def test_a_session_is_created_once(self) -> None:
        info = SessionInfo("s", "s", None, "Title", "/work", 1.5, 1.5)
        assert await _store.create(info) is True
        assert await _store.create(SessionInfo("s", "s", title="Other")) is False
        assert await _store.find("s") == info
        assert await _store.read("s") == []
        assert (await _store.find("s")).updated == 1.5
        await _store.append("s", [_said("a", time=2), _said("b", time=1e9 + 0.123)], 0, None)
        await _store.append("s", [_said("a", time=5)], 2, None)
        assert (await _store.find("s")).updated == 1e9 + 0.123
        assert [info.updated for info in await _store.sessions()] == [1e9 + 0.123]

    async def test_sessions_are_listed_by_tree_and_age(self) -> None:
        tree = [("z", "z", None), ("Z", "Z", None), ("z/2", "z", "z"), ("z/2/1", "z", "z/2")]
        for id, root, parent in tree:
            await _store.create(SessionInfo(id, root, parent))
        await _store.append("z", [_said("a")], 0, None)
        for asked, ids in ((None, ["z", "Z"]), ("z", ["z", "z/2", "z/2/1"]), ("%", [])):
            assert [info.id for info in await _store.sessions(asked)] == ids
        below = [SessionInfo(*each) for each in tree[2:]]
        assert (await _store.sessions("z"))[1:] == below
        assert await _store.find("z/2/1") == below[1]

    async def test_the_newest_sessions_come_in_pages(self) -> None:
        for id, created in (("b", 1.0), ("d", 0.1 + 0.2), ("a", 2.0), ("c", 1.0)):
            await _store.create(SessionInfo(id, id, created=created))
        await _store.create(SessionInfo("a/1", "a", "a", created=3.0))
        pages = [_store.newest(None, 2, at) for at in (None, (1.0, "c"), (0.1 + 0.2, "d"))]
        ids = [[info.id for info in page] for page in await gather(pages)]
        assert ids == [["a", "c"], ["b", "d"], []]
        assert await _store.newest("nobody", 2) == []

    async def test_a_long_log_is_written_and_read_whole(self) -> None:
        records = [_said(str(n)) for n in range(2500)]
        await _new("s")
        assert await _store.append("s", records, 0, None) == records
        assert await _store.read("s") == records
        assert await _store.read("s", 1, 2000) == records[1:2001]

    async def test_a_missing_session_is_not_found(self) -> None:
        await _new()
        for id in ("S", "", "s\0", "\udcff", _ODD):
            await _refused(SessionNotFound, _store.find(id), _store.read(id), _store.get(id, "a"))
            await _refused(SessionNotFound, _store.claim(id), _store.claim(id, True))
            await _refused(SessionNotFound, _store.search(id, "", 0, 1), _store.load(id))
            await _refused(SessionNotFound, _store.save(View(SessionInfo(id, id))))
            for records in ([_said("a")], []):
                await _refused(SessionNotFound, _store.append(id, records, 0, None))
            await _store.release(id, "claim")
            await _store.delete(id)
        assert (await _store.find("s")).id == "s"

    async def test_records_are_read_by_position_and_id(self) -> None:
        a, b, c = records = [_said(id) for id in "cab"]
        await _new("other", _said("x"), _said("a", "Another."))
        await _new("s", *records)
        assert await _store.read("s") == records
        for after, limit, part in ((1, None, [b, c]), (1, 1, [b]), (0, 0, []), (9, 5, [])):
            assert await _store.read("s", after, limit) == part
        assert await _store.get("s", a.id) == a
        assert await _store.get("s", b.id, 1) == b
        for id, after in ((b.id, 2), ("x", 0), ("A", 0), ("a\0", 0), ("\udcff", 0), (_ODD, 0)):
            assert await _store.get("s", id, after) is None

    async def test_an_append_gives_what_the_writer_has_not_seen(self) -> None:
        a, b, c = map(_said, "abc")
        await _new("s", a)
        assert await _store.append("s", [b], 1, None) == [b]
        assert await _store.append("s", [c], 1, None) == [b, c]
        assert await _store.append("s", [], 2, None) == [c]
        assert await _store.append("s", [_said("d")], 4, None) == []
        assert await _ids() == list("abcd")

    async def test_the_first_record_with_an_id_stands(self) -> None:
        a, b, c = map(_said, "abc")
        await _new("s", a)
        assert await _store.append("s", [a], 0, None) == [a]
        assert await _store.append("s", [_said("a", "Changed."), b], 1, None) == [b]
        assert await _store.append("s", [c, _said("c", "Changed.")], 2, None) == [c]
        assert await _store.read("s", 2) == [c]
        assert await _store.read("s") == [a, b, c]

    async def test_any_text_comes_back_as_it_was(self) -> None:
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
        await _store.create(info)
        await _store.append(info.id, records, 0, None)
        assert await _store.sessions(info.id) == [info]
        assert await _store.read(info.id) == records
        assert await _store.get(info.id, records[2].id) == records[2]
        assert await _store.search(info.id, "汉字", 3, 5) == [records[3].id]

    async def test_a_session_has_one_writer(self) -> None:
        await _new()
        await _new("other")
        first, elsewhere = await _store.claim("s"), await _store.claim("other")
        await _refused(SessionBusy, _store.claim("s"))
        await _refused(SessionBusy, _store.append("s", [_said("x")], 0, elsewhere))
        await _store.append("s", [_said("a")], 0, first)
        await _store.append("s", [_said("b")], 1, None)
        await _store.release("s", first)
        await _refused(SessionBusy, _store.append("s", [_said("x")], 2, first))
        assert await _store.claim("s") != first
        assert await _ids() == ["a", "b"]

    async def test_a_writer_that_lost_its_claim_changes_nothing(self) -> None:
        await _new("s", _said("a"))
        lost, held = await _store.claim("s"), await _store.claim("s", True)
        for records in ([_said("x"), _said("y")], [_said("a")], []):
            await _refused(SessionBusy, _store.append("s", records, 1, lost))
        await _store.release("s", lost)
        await _refused(SessionBusy, _store.claim("s"))
        await _store.append("s", [_said("b")], 1, held)
        assert await _ids() == ["a", "b"]

    async def test_one_of_many_rivals_wins(self) -> None:
        created = await gather([_store.create(SessionInfo("s", "s"))] * 12)
        claims = await gather([catch(SessionBusy)(_store.claim("s"))] * 12)
        assert sum(created) == sum(isinstance(claim, str) for claim in claims) == 1

    async def test_concurrent_appends_stay_whole_and_in_one_order(self) -> None:
        await _new()
        batches = [[_said(f"{n}-{part}") for part in range(3)] for n in range(20)]
        seen = await gather(_store.append("s", batch, 0, None) for batch in batches * 2)
        records = await _store.read("s")
        assert len(records) == 60
        assert all(records[at : at + 3] in batches for at in range(0, 60, 3))
        for batch, view in zip(batches * 2, seen, strict=True):
            assert view == records[: len(view)] and len(view) % 3 == 0 and batch[-1] in view
        assert await _store.read("s", 59) == records[59:]

    def test_a_live_writer_is_respected_and_a_dead_one_replaced(self) -> None:
        async def rivals() -> tuple[str, str]:
            one, other = (open_runtime(Interpreter(self.open())) for _ in range(2))
            async with one as first, other as second:
                (await first.run(effect(_new)())).unwrap()
                lost = (await first.run(_store.claim("s"))).unwrap()
                (await second.run(_refused(SessionBusy, _store.claim("s")))).unwrap()
                held = (await second.run(_store.claim("s", True))).unwrap()
                late = _store.append("s", [_said("x")], 0, lost)
                (await first.run(_refused(SessionBusy, late))).unwrap()
                (await second.run(_store.append("s", [_said("a")], 0, held))).unwrap()
            return lost, held

        earlier = anyio.run(rivals, backend=self.backend)
        claim, ids = self._run(gather([_store.claim("s"), _ids()]), self.reopen())
        assert claim not in earlier and ids == ["a"]

    async def test_a_snapshot_is_the_latest_or_nothing(self) -> None:
        reply = Reply(AssistantMessage("", (ToolCall("c", "look"),)), Usage(1, 2, cost=0.1))
        configured = log.Configured(Profile(model="m", compaction=_POLICY))
        records = [_said("a", _ODD), Record("b", configured), Record("c", log.Replied(reply, 2))]
        await _new("s", *records)
        await _new("other")
        assert await _store.load("s") is None
        for length in (1, 3):
            view = await Reader(await _store.find("s")).skip(length)
            await _store.save(view)
            assert await _store.load("s") in (view, None)
        assert await _store.load("other") is None

    async def test_a_deleted_session_leaves_nothing_and_takes_nothing_else(self) -> None:
        for session in ("other", "s"):
            await _new(session, _said("a", "walrus"))
            assert await _store.search(session, "walrus", 0, 5) == ["a"]
        claim = await _store.claim("s")
        await _store.save(View(SessionInfo("s", "s"), 1))
        await _store.delete("s")
        await _refused(SessionNotFound, _store.read("s"))
        await _texts("narwhal")
        await _refused(SessionBusy, _store.append("s", [_said("x")], 1, claim))
        assert await _store.claim("s")
        assert await _store.load("s") is None
        assert await _ids() == await _found("narwhal") == ["1"] and await _found("walrus") == []
        assert await _store.search("other", "walrus", 0, 5) == ["a"]

    async def test_search_ranks_every_term_first_and_rare_terms_next(self) -> None:
        filler = " filler" * 200
        await _texts("port a", "harbour a", f"harbour port{filler}", "port b", *"cdefgh")
        assert (await _found("Harbour PORT"))[:2] == ["3", "2"]
        assert sorted(await _found("harbour port")) == ["1", "2", "3", "4"]
        assert await _found("harbour port", limit=1) == ["3"]
        assert await _found("harbour port", after=3, limit=1) == ["4"]
        assert await _found("harbour") == ["2", "3"]

    async def test_search_finds_chinese_identifiers_and_accents(self) -> None:
        code = "call parseHttpHeader(MAX_RETRY_COUNT)"
        await _texts("数据库密码是蓝色海豚", code, "Größe ÉTÉ v2.13", "据说")
        wanted = {"海豚": "1", "数据库": "1", "蓝": "1", "parseHttpHeader": "2", "header": "2"}
        wanted |= {"max_retry_count": "2", "retry": "2", "été": "3", "GRÖSSE": "3", "v2.13": "3"}
        for query, id in wanted.items():
            assert (await _found(query))[:1] == [id], query

    async def test_a_query_is_only_text(self) -> None:
        await _texts("apple", "pear", "this or that", "x" * 50_000)
        for query in ('"apple', "apple*", "-apple", "!apple", "terms:apple", "^apple\0", "apple:*"):
            assert await _found(query) == ["1"], query
        assert sorted(await _found("apple NOT pear")) == ["1", "2"]
        assert await _found("OR") == ["3"]
        assert await _found("x" * 50_000) == ["4"]
        many = " ".join(f"w{n}" for n in range(5000))
        for query in ("", " ", '"', "*", "%", "_", "app*", "NEAR(", "\udcff", "{,}", many):
            assert await _found(query) == [], query

    async def test_search_keeps_up_and_stays_in_its_session(self) -> None:
        await _new("other", _said("x", "needle"))
        await _texts(*(f"straw number{n}" for n in range(1, 451)))
        assert await gather([_found("needle")] * 3) == [[]] * 3
        assert (await _found("number450"))[0] == "450"
        await _store.append("s", [Record("b", log.Began()), _said("n", "needle")], 450, None)
        assert await _found("needle") == ["n"]

    async def test_facts_are_kept_once_and_forgotten_for_each_workspace(self) -> None:
        long = " ".join(str(n**5) for n in range(2000))
        await _store.remember("/a", ["one", _ODD, "one"])
        await _store.remember(_ODD, ["one", "elsewhere"])
        await _store.remember("/a", [long, "one", "One"])
        await _store.remember("/a", [])
        assert await _store.facts("/a", 10) == ["One", long, _ODD, "one"]
        assert await _store.facts("/a", 1) == ["One"]
        assert await _store.facts("/", 10) == []
        if error := await catch(StoreError)(_store.forget("/a", [_ODD, "one", "absent"])):
            assert "`forget` method" in error.message  # A store need not have it.
        else:
            assert await _store.facts("/a", 10) == ["One", long]
        assert await _store.facts(_ODD, 10) == ["elsewhere", "one"]

    def test_facts_outlive_the_process(self) -> None:
        assert self._run(_store.remember("/a", ["one"]), self.open()) is None
        assert self._run(_store.facts("/a", 10), self.reopen()) == ["one"]


def _as_program(steps: Callable[[Any], object]) -> Callable[[StoreContract], None]:
    return lambda self: self._run(effect(steps)(self), self.open())


for _name, _steps in inspect.getmembers(StoreContract, inspect.iscoroutinefunction):
    setattr(StoreContract, _name, _as_program(_steps))  # So that pytest needs no plugin for them.
