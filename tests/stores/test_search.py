"""Search over entries that are far larger than a batch, and what a delete leaves behind."""

import random
import sqlite3
from contextlib import closing

import pytest

from effectagent.backends.stores import index
from effectagent.domain import Record, SessionInfo, UserMessage, log
from effectagent.features.recall import search
from effectagent.kernel import effect, gather
from tests.stores.support import STORE, on


def said(id, text):
    return Record(id, log.Prompted(UserMessage(text)), 1.0, len(text))


def session(id, *texts, root=None, parent=None):
    records = [said(str(n), text) for n, text in enumerate(texts, 1)]
    created = STORE.create(SessionInfo(id, root or id, parent))
    return created.bind(lambda _: STORE.append(id, records, 0, None))


def test_terms_that_lie_pieces_apart_count_as_one_entry(anywhere):
    straw = "straw " * 50_000
    filled = session("s", "first", f"first {straw} middle {straw} last", "last", straw)
    queries = [STORE.search("s", query, 0, 1) for query in ("first last", "middle", "absent")]
    assert on(anywhere, filled.bind(lambda _: gather(queries))).unwrap() == [["2"], ["2"], []]


def test_terms_are_counted_outside_the_lock_and_an_interrupted_index_goes_on(path, monkeypatch):
    sizes = []

    def counting(text):
        with closing(sqlite3.connect(path, timeout=0)) as other:
            other.execute("BEGIN IMMEDIATE")
        sizes.append(len(text))
        if len(sizes) == 3:
            raise InterruptedError
        return search.row_of(text)

    monkeypatch.setattr(index, "row_of", counting)
    on(path, session("s", "straw " * 30_000 + "needle")).unwrap()
    with pytest.raises(InterruptedError):
        on(path, STORE.search("s", "needle", 0, 5))
    assert on(path, STORE.search("s", "needle", 0, 5)).unwrap() == ["1"]
    assert max(sizes) < 40_000


@pytest.mark.parametrize("seed", range(5))
def test_cutting_a_text_loses_no_term_and_moves_no_match(monkeypatch, seed):
    parts = ["parseHttp", "été", "数据库密码" * 300, "MAX_2", "rye", "ryebread", " ", "\n", ", "]
    text = " ".join(random.Random(seed).choices(parts, k=40))
    queries = ("rye", "yebrea", "ÉTÉ", "密码", "http absent", "absent")
    whole = [list(search.locate(text, search.Query.of(query)))[-1] for query in queries]
    monkeypatch.setattr(search, "_PIECE", 7)
    monkeypatch.setattr(search, "_WINDOW", 97)
    assert search.row_of(text)[0] == len(search.terms(text))
    found = {term for span in search.pieces(text) for term in search.terms(text[span])}
    assert found == set(search.terms(text))
    assert [list(search.locate(text, search.Query.of(query)))[-1] for query in queries] == whole


def test_a_delete_takes_the_sessions_below_and_no_others(anywhere):
    @effect
    def work():
        yield from gather([session("c1"), session("c1/own"), session("c10")], 1)
        for id in ("c1/t1.1", "c1/t1.1/t1.1", "c1/t1.10"):
            yield from session(id, "walrus", root="c1", parent=id.rpartition("/")[0])
        yield from STORE.delete("c1/t1.1")
        assert [info.id for info in (yield from STORE.sessions("c1"))] == ["c1", "c1/t1.10"]
        yield from STORE.delete("c1")
        assert (yield from STORE.sessions("c1")) == []
        assert [info.id for info in (yield from STORE.sessions())] == ["c1/own", "c10"]

    on(anywhere, work()).unwrap()


def test_deleted_words_leave_the_file_and_other_indexes_stay(path, monkeypatch):
    @effect
    def work():
        yield from session("other", "narwhal")
        yield from session("s", "walrus")
        yield from session("s/t1.1", "walrus " * 9000, root="s", parent="s")
        yield from gather(STORE.search(id, "walrus", 0, 5) for id in ("other", "s", "s/t1.1"))
        yield from STORE.delete("s")
        assert path.with_name(f"{path.name}-wal").stat().st_size == 0
        monkeypatch.delattr(index, "row_of")
        return (yield from STORE.search("other", "narwhal", 0, 5))

    assert on(path, work()).unwrap() == ["1"]
    assert b"narwhal" in path.read_bytes() and b"walrus" not in path.read_bytes()
