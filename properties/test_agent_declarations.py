"""The tri-state setting against a table written apart from the resolver, and the file loader."""

import json
import tempfile
from pathlib import Path

import pytest
from attrs import asdict, evolve
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from effectagent.backends.agent_files import load_agents, to_markdown
from effectagent.backends.agent_files.declaration import declare
from effectagent.backends.local.front_matter import _Reader
from effectagent.backends.rules.builtin import idle_pattern
from effectagent.domain import (
    AgentSpec,
    CompactionConfig,
    Custom,
    Disabled,
    Inherit,
    Policy,
    Profile,
    Rule,
)
from effectagent.features.profiles import resolve, resolve_compaction
from effectagent.features.subagents import GENERAL, roster

quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)

DEFAULTS = {
    "trigger_tokens": 0,
    "trigger_messages": 0,
    "reserved": 20_000,
    "keep_tokens": -1,
    "keep_messages": 20,
    "keep_tokens_min": 2000,
    "keep_tokens_max": 8000,
    "keep_tokens_ratio": 0.25,
    "summary_prompt": CompactionConfig().summary_prompt,
    "flush_before_compact": False,
    "offload_before_compact": True,
    "model": None,
    "keep_user_tokens": -1,
    "keep_instruction_tokens": -1,
    "keep_notes_tokens": -1,
}
SCALED = [key for key, value in DEFAULTS.items() if value == -1]
COUNTS = [key for key, value in DEFAULTS.items() if type(value) is int]

counts = st.integers(0, 10_000) | st.integers(0, 2**31 - 1)
texts = st.text(max_size=30) | st.sampled_from(["\n---\n", "a: b #c", "“x”", "\x85\u2028\xa0\t"])
blocks = st.fixed_dictionaries(
    {},
    optional=dict.fromkeys(COUNTS, counts | counts.map(float))
    | dict.fromkeys(SCALED, st.just(-1) | counts)
    | {
        "keep_tokens_ratio": st.floats(0, 1, exclude_min=True) | st.just(1),
        "summary_prompt": st.builds("{}{{messages}}{}".format, texts, texts),
        "flush_before_compact": st.booleans(),
        "offload_before_compact": st.booleans(),
        "model": st.just("openai/small"),
    },
).filter(lambda keys: keys.get("keep_tokens_min", 0) <= keys.get("keep_tokens_max", 2**31))
configs = blocks.map(lambda keys: CompactionConfig(**keys))
declarations = st.sampled_from([Inherit(), Disabled()]) | configs.map(Custom)

not_counts = st.sampled_from(["60", 1.5, True, 2**31, -2, [1], {"a": 1}, float("inf")])
faults = st.one_of(
    st.dictionaries(st.sampled_from(COUNTS), not_counts, min_size=1),
    st.sampled_from([{key: -1} for key in COUNTS if key not in SCALED]),
    st.sampled_from([0, -0.5, 1.01, float("nan"), "0.5", True]).map(
        lambda ratio: {"keep_tokens_ratio": ratio}
    ),
    counts.map(lambda high: {"keep_tokens_min": high + 1, "keep_tokens_max": high}),
    (texts | st.just(5)).map(lambda prompt: {"summary_prompt": prompt}),
    st.sampled_from([1, "maybe", []]).map(lambda flag: {"flush_before_compact": flag}),
    st.sampled_from([{"trigger": 5}, {"enabled": True}, {"model": 5}]),
)


def load(*contents):
    with tempfile.TemporaryDirectory() as folder:
        for number, content in enumerate(contents):
            data = content.encode() if isinstance(content, str) else content
            Path(folder, f"{number}.md").write_bytes(data)
        return load_agents(folder)


def file(keys, camel):
    """Block YAML, written without the product's own writer."""

    def spell(key):
        first, *rest = key.split("_")
        return first + "".join(map(str.title, rest)) if camel else key

    rows = [f"\n  {spell(key)}: {json.dumps(value)}" for key, value in keys.items()]
    block = "".join(rows).replace(": NaN", ": .nan").replace(": Infinity", ": .inf")
    return f"---\ndescription: Bakes.\ncompaction:{block or ' {}'}\ntools: Read\n---\nBake."


OWN, PARENTS, USUAL = (CompactionConfig(reserved=n) for n in (1, 2, 20_000))
PARENT_STATES = {
    "no parent": None,
    "unset": Policy(USUAL, "defaults"),
    "off": Policy(None, "declared"),
    "off from above": Policy(None, "parent"),
    "custom": Policy(PARENTS, "declared"),
    "custom from above": Policy(PARENTS, "parent"),
}
INHERITED = {
    "no parent": (USUAL, "defaults"),
    "unset": (USUAL, "defaults"),
    "off": (None, "parent"),
    "off from above": (None, "parent"),
    "custom": (PARENTS, "parent"),
    "custom from above": (PARENTS, "parent"),
}
TABLE = {
    **dict.fromkeys(["", "compaction:", "compaction: null", "compaction: ~"], INHERITED),
    **{
        f"compaction: {written}": dict.fromkeys(PARENT_STATES, (config, "declared"))
        for config, spellings in (
            (None, ["false", "False", "off", "OFF", "no", '"false"', "'FaLsE'"]),
            (USUAL, ["true", "TRUE", "on", "Yes", '"true"', "{}"]),
            (OWN, ["{reserved: 1}", "\n  reserved: 1.0"]),
        )
        for written in spellings
    },
}


@pytest.mark.parametrize("written", TABLE)
def test_every_declaration_under_every_parent(written):
    loaded = load(f"---\n{written}\n---\nBake.")
    assert loaded.warnings == ()
    for state, parent in PARENT_STATES.items():
        policy = resolve_compaction(loaded.agents[0].compaction, parent)
        assert (policy.config, policy.source) == TABLE[written][state], state


@quick
@given(st.lists(declarations, min_size=1, max_size=12))
def test_in_a_chain_the_nearest_declaration_decides(chain):
    profile = Profile()
    for depth, declared in enumerate(chain):
        profile = resolve(AgentSpec("a", compaction=declared), profile, None, child=depth > 0)
    spoken = [declared for declared in chain if declared != Inherit()]
    config = getattr(spoken[-1], "config", None) if spoken else USUAL
    source = "declared" if chain[-1] != Inherit() else "parent" if spoken else "defaults"
    assert profile.compaction == Policy(config, source)

    general = roster([AgentSpec(GENERAL.name, compaction=chain[0])])[GENERAL.name]
    assert resolve(general, profile, None, child=True).compaction.config == config


@quick
@given(declarations, st.lists(declarations, min_size=1, max_size=6))
def test_the_last_setter_wins(first, order):
    spec = AgentSpec("a", compaction=first)
    for wanted in order:
        if isinstance(wanted, Custom):
            spec = spec.with_compaction(wanted.config)
        else:
            spec = (
                spec.inheriting_compaction() if wanted == Inherit() else spec.without_compaction()
            )
    assert spec == AgentSpec("a", compaction=order[-1])


@quick
@given(blocks, st.booleans())
def test_yaml_and_code_give_the_defaults_plus_the_keys(keys, camel):
    expected = DEFAULTS | keys
    if "keep_messages" in keys and "keep_tokens" not in keys:
        expected["keep_tokens"] = 0
    if expected["keep_tokens_min"] > expected["keep_tokens_max"]:
        lone = keys.get("keep_tokens_min", keys.get("keep_tokens_max"))
        expected["keep_tokens_min"] = expected["keep_tokens_max"] = lone
    loaded = load(file(keys, camel))
    assert loaded.warnings == ()
    assert loaded.agents[0].compaction == Custom(CompactionConfig(**keys))
    assert asdict(CompactionConfig(**keys)) == expected


@quick
@given(blocks, faults, blocks, st.booleans())
def test_an_invalid_block_warns_once_inherits_and_touches_no_other_file(keys, fault, other, camel):
    with pytest.raises((ValueError, TypeError)):
        CompactionConfig(**keys | fault)
    text = file(keys | fault, camel)
    loaded = load(file(other, camel), text, file(other, camel))
    before, spoilt, after = loaded.agents
    (warning,) = loaded.warnings
    assert spoilt == AgentSpec("1", "Bakes.", "Bake.", tools=("read",))
    assert before.compaction == after.compaction == Custom(CompactionConfig(**other))
    key = warning.key.removeprefix("compaction.")
    assert warning.file == spoilt.path
    assert key.lower().replace("_", "") in [name.replace("_", "") for name in fault]
    assert text.split("\n")[warning.line - 1].startswith(f"  {key}:")


trimmed = texts.map(str.strip)
tools = st.lists(st.sampled_from(["read", "bash", "weigh", "mcp__db__*"]), unique=True).map(tuple)
rules = st.builds(Rule, texts.filter(bool), texts, st.sampled_from(["allow", "ask", "deny"]))
specs = st.builds(
    AgentSpec,
    texts.map(lambda text: " ".join(f"a{text}".split())),
    trimmed,
    trimmed.filter(lambda prompt: not set(prompt) & set("\0\r\x1a")),
    mode=st.sampled_from(["primary", "subagent", "all"]),
    models=st.lists(st.sampled_from(["sonnet", "a/b:c, d"])).map(tuple),
    tools=st.none() | tools,
    disallowed_tools=tools,
    permissions=st.lists(rules, max_size=3).map(tuple),
    skills=st.none() | tools,
    max_steps=st.none() | counts,
    temperature=st.none() | st.floats(0, 2),
    top_p=st.none() | st.floats(0, 1),
    context_window=st.none() | st.integers(1, 10**6),
    hidden=st.booleans(),
    compaction=declarations,
    headers=st.sampled_from([{}, {"Key": "Bearer ${KEY}"}]),
)


@quick
@given(specs, st.booleans())
def test_a_round_trip_through_yaml(spec, remote):
    if remote:
        spec = evolve(spec, url="https://bakery.example/a2a", compaction=Inherit())
    assume(not any(map(idle_pattern, spec.permissions)))
    # From the text, since the encoding of a few random characters is anybody's guess.
    assert declare(to_markdown(spec), "", lambda *note: pytest.fail(str(note))).spec == spec


KEYS = "name description mode model tools disallowedTools permission skills steps temperature"
KEYS += " hidden compaction url headers color tols ? <<"
PIECES = [*"[]{}(),:*&!|>#'\"“”-?%@`\\\t\n\x01\x85/", "\n  ", "\n- ", ": ", " ", "---", "&a ", "*a"]
PIECES += ["Read", "Bash", "mcp__", "deny", "reserved", "true", "1e999", "0x_", "!!int ", "!!set "]
PIECES += ["!!float ", "!!bool ", '"\\U99999999"', "action", "effect", "tool", "<<", "=", '""']
junk = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.floats() | junk,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(junk, inner, max_size=3),
    max_leaves=5,
)
rows = st.builds("{}: {}".format, st.sampled_from(KEYS.split()), junk | values.map(json.dumps))
headers = st.lists(rows | junk, max_size=5).map(lambda lines: "\n".join(["---", *lines, "---"]))
marks = st.sampled_from([b"", b"\xff\xfe", b"\xfe\xff", b"\xff\xfe\0\0", b"---\n"])


words = st.lists(st.sampled_from([*PIECES, "a", "é", "Null", " #", "\xa0"]), max_size=4).map(
    "".join
)


@settings(quick, max_examples=300)
@given(
    st.lists(
        st.sampled_from(["", "Read", "null", "True", "e1"]).flatmap(lambda w: words.map(w.__add__)),
        min_size=1,
        max_size=3,
    )
)
def test_the_shortcut_for_simple_lines_agrees_with_the_parser(texts):
    header = "".join(f"k{number}: {text}\n" for number, text in enumerate(texts))
    assume("&a" not in header)  # An alias inside itself refuses the file.
    short, full = (read(header, 2).value_or(None) for read in (_Reader().fields, _Reader().parsed))
    assert short == full


@settings(quick, max_examples=400)
@given(headers | st.builds(bytes.__add__, marks, st.binary()))
def test_any_bytes_give_a_usable_agent_or_a_warning(content):
    loaded = load(content, "---\nname: good one\n---")
    assert loaded.agents[-1].name == "good one"
    assert len(loaded.agents) == 2 or loaded.warnings
    for spec in loaded.agents:
        resolve(spec, Profile(), None, child=True)
        assert to_markdown(spec).encode()
    assert all(str(warning).encode() for warning in loaded.warnings)
