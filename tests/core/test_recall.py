"""What a search by `recall` finds in a conversation that has left the context, and how it reads."""

import re

import pytest

from effectagent import Agent, CompactionConfig
from effectagent.testing import call
from tests.support import Bench

SMALL_TALK = [f"What did you make of the weather on day {n}?" for n in range(20)]


def found(query, *lines):
    """The hits, after the user and the model have said the lines in turn."""
    lines = [*lines, *["Goodbye."] * (2 + len(lines) % 2)]
    bench = Bench(*lines[1::2], call("recall", query=query), "Done.")
    agent = Agent(compaction=CompactionConfig(keep_messages=1, keep_user_tokens=0))
    for line in lines[::2]:
        bench.run(agent.ask(line, session="s")).unwrap()
    bench.run(agent.compact("s")).unwrap()
    bench.run(agent.ask("Look it up.", session="s")).unwrap()
    return bench.results()[-1].text.split("\n\n")


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("What did you paint?", "I was painting a lake."),
        ("Which city?", "Both cities were cold."),
        ("Who bakes?", "Ann is baking."),
        ("dying", "The battery is dying."),
        ("to be or not to be", "To be or not to be, he asked."),
        ("Wo liegt der Schlüssel?", "Der Schlüssel liegt im Keller."),
        ("где лежит ключ", "Ключ лежит в подвале."),
        ("鍵はどこ", "鍵は地下室にあります。"),
        ("İzmir", "İİİ İzmir güzel."),
        ("Zürich", "We flew to Zurich."),
        ("cafes", "She runs a café."),
    ],
)
def test_the_words_that_matter_decide_in_any_form(query, said):
    assert found(query, *SMALL_TALK, said)[0].endswith(said)


@pytest.mark.parametrize(
    ("query", "word"),
    [("zurich", "Zürich"), ("lodz", "ŁÓDŹ"), ("izmir", "İzmir"), ("αθηνα", "Αθήνα")],
)
def test_a_word_is_found_and_shown_without_its_accents(query, word):
    assert word in found(query, *SMALL_TALK, f"{'Straw. ' * 200}{word}{' Straw.' * 200}")[0]


def test_an_accent_that_is_asked_for_comes_first():
    assert found("má", "ma ma", "mà mà", "Con yêu má.", "ma")[0].endswith("má.")


def test_an_answer_is_found_by_the_words_of_its_question():
    others = [line for n in range(12) for line in (f"Ann waved {n}.", "Yes.", "No.")]
    hits = found("Where does Ann park?", *others, "Where is the parking?", "Ann uses bay nine.")
    assert any(hit.endswith("Ann uses bay nine.") for hit in hits[:2])


def test_an_exact_phrase_comes_before_any_number_of_near_ones():
    near = [f"The line of the end, line {n}, end." for n in range(30)]
    exact = "After much else was said and done, we came to the end of the line at last."
    assert found("end of the line", *near, exact, *near[:6])[0].endswith(exact)


def test_each_hit_says_who_spoke_and_when():
    headings = [hit.partition("\n")[0] for hit in found("walrus", "A walrus?", "A walrus!")]
    who = [re.fullmatch(r'\[id="\S+" (\w+), \d{4}-\d\d-\d\d \d\d:\d\d]', h)[1] for h in headings]
    assert sorted(who) == ["user", "you"]


def test_loose_hits_share_a_short_result_and_show_where_the_words_meet():
    lines = [f"otter {'and so on ' * 50}an otter by a pier {n}. {'More. ' * 50}" for n in range(12)]
    hits = found("Which otters like piers?", *lines)
    assert len(hits) >= 4 and len("\n\n".join(hits)) <= 1100
    assert all("an otter by a pier" in hit for hit in hits)
