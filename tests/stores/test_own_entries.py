"""Entries of one's own: every store and export keeps them, and a stranger skips them."""

import dataclasses
from datetime import date
from decimal import Decimal
from uuid import UUID

import pytest
from attrs import frozen

from effectagent import Agent, run_sync
from effectagent.domain import StoreError
from effectagent.domain.log import Own, Unknown
from effectagent.kernel import service
from effectagent.layers import store
from effectagent.presets import decode_entry, encode_entry
from effectagent.services import Sessions, Store
from tests.cli.harness import Cli
from tests.support import Bench

sessions = service(Sessions)


@frozen
class Rated(Own):
    stars: int
    day: date


@dataclasses.dataclass
class Tagged:
    tags: list[str]
    price: Decimal = Decimal("4.50")
    order: UUID = UUID(int=7)


MINE = {"rating": Rated(5, date(2026, 1, 2)), "tags": Tagged(["rye", "\0 汉字"])}


class Noted(Bench):
    """A session with one turn, and then our entries."""

    def __init__(self, db):
        super().__init__("One.", "Two.", layers=[store(db)])
        self.do(Agent().ask("Go.", session="s"))
        self.do(sessions.append("s", MINE))

    def do(self, work):
        return run_sync(work, self.interpreter).unwrap()

    def mine(self, session):
        return {r.id: r.entry for r in self.do(service(Store).read(session)) if r.id in MINE}


def test_they_are_kept_and_the_model_never_sees_them(anywhere):
    bench = Noted(anywhere)
    assert bench.do(Agent().ask("Again.", session="s")).text == "Two."
    assert [message.text for message in bench.requests()[-1].messages] == ["Go.", "One.", "Again."]
    assert bench.mine("s") == bench.mine(bench.do(sessions.fork("s"))) == MINE


def test_a_program_without_their_classes_copies_and_exports_them(db, tmp_path):
    bench, cli = Noted(db), Cli(tmp_path)
    copy = cli("sessions", "fork", "s", "--db", db).stdout.strip()
    entries = {
        e["id"]: e["entry"] for e in cli.json("sessions", "export", copy, "--db", db)["entries"]
    }
    assert entries["rating"]["kind"] == f"{__name__}:Rated"
    assert entries["rating"]["data"] == {"stars": 5, "day": "2026-01-02"}
    assert bench.mine(copy) == MINE


@pytest.mark.parametrize("change", [(":Rated", ":Gone"), ('"stars"', '"points"')])
def test_an_entry_whose_class_is_gone_or_has_changed_is_kept_as_it_is(change):
    text = encode_entry(Rated(5, date(2026, 1, 2))).replace(*change)
    entry = decode_entry(text)
    assert isinstance(entry, Unknown) and entry.data["day"] == "2026-01-02"
    assert encode_entry(entry) == text


@pytest.mark.parametrize("entries", [{"x": {"stars": 5}}, {"x": Rated}, {"a2": Tagged([])}])
def test_an_entry_that_cannot_be_kept_is_refused_before_it_is_stored(entries):
    bench = Bench("Done.")
    bench.ask().unwrap()
    log = bench.log()
    assert isinstance(bench.run(sessions.append("s", entries)).failure(), StoreError)
    assert bench.log() == log
