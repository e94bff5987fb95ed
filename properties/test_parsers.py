"""Whatever our own parsers are given, they give a value or a typed error."""

import json
import posixpath
from contextlib import suppress

from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st
from returns.result import Failure

from effectagent.backends.agent_files.spelling import parse_rule
from effectagent.backends.local.front_matter import parse
from effectagent.backends.providers.failures import Fault
from effectagent.backends.providers.wire import Reader
from effectagent.backends.rules.builtin import access_to, idle_pattern, is_narrower
from effectagent.coding.tools.walk import Patterns
from effectagent.domain import ModelError, Rule, ToolCall, ToolSpec
from effectagent.features.mending import mend
from effectagent.rules import verdict


def texts(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=10).map("".join)


WILD = (*"*?[]!^-\\/{},.~ :", "**", "**/", "../", "[:alpha:]", "[z-a]", "&&", "--", "a", "é", "\n")
patterns = texts(*WILD)
tools = st.sampled_from(["bash", "Bash", "read", "Edit", "Agent", "mcp__", "*", "a/", "", "x y"])
forms = st.sampled_from(["{}:{}", "{}({})", "{}{}"])


@given(st.builds(str.format, forms, tools, patterns), st.sampled_from(["allow", "deny"]), patterns)
def test_any_text_is_a_rule_or_a_value_error(text, action, target):
    rules = []
    with suppress(ValueError):
        rules += parse_rule(text, action)
        rules.append(Rule.parse(text, action))
    for rule in rules:
        assert rule.action == action and idle_pattern(rule) != "" and not is_narrower(rule, rule)
        for tool in ("bash", "read"):
            assert verdict([[rule]], evolve(access_to(tool, target), default="ask")) in (
                action,
                "ask",
            )


@given(st.sampled_from(["bash", "read"]), patterns, patterns, st.booleans())
def test_a_denial_covers_all_that_the_same_pattern_would_allow(tool, pattern, target, glob):
    for path in (target, pattern.replace("*", "a/b").replace("?", "c")):
        # A path is resolved before it is judged.
        path = posixpath.relpath(posixpath.join("/w", path), "/w").lstrip("./") or "."
        access = evolve(access_to(tool, path), default="ask")
        if verdict([[Rule(tool, pattern, "allow", glob)]], access) == "allow":
            assert verdict([[Rule(tool, pattern, "deny", glob)]], access) == "deny"


@given(texts(*WILD, "#", "\r"), patterns)
def test_any_text_is_an_ignore_file_and_a_glob(text, name):
    ignores = Patterns().plus(text).enter(name)
    assert ignores.test(True)(name) in (True, False)
    assert ignores.plus("*").test(False)("a") and not ignores.plus("!a").test(False)("a")
    glob = Patterns.of_glob(text)
    assert glob is None or glob.enter(name).test(False)(name) in (True, False)


YAML = (*"[]{}:,&*!|>#'\"-?%@`\t\n ", "---\n", "name: ", "tools:", "\n  ", "- ", "!!", "<<", "&a ")


@given(texts(*YAML), st.sampled_from(["{}", "---\n{}\n---\nBody", "---\nname: {}\n---"]))
def test_any_text_is_front_matter_or_a_reason(text, form):
    parsed = parse(form.format(text), {"name", "tools"}.__contains__)
    if isinstance(parsed, Failure):
        assert parsed.failure()
    else:
        assert all(
            field.line > 0 and isinstance(field.words, str) for field in parsed.unwrap().fields
        )


def events(data, cuts):
    """The events of a body that arrives cut at those places, or the kind of its fault."""
    ends = sorted({cut % (len(data) + 1) for cut in cuts} | {len(data)})
    chunks = [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    reader = Reader(lambda problem, kind: Fault(ModelError(problem, kind)))
    try:
        return [*(event for chunk in chunks for event in reader.feed(chunk)), *reader.end()]
    except Fault as fault:
        return fault.error.kind


cuts = st.lists(st.integers(0, 500), max_size=30)
SSE = (
    "data:",
    "data: ",
    "event: x",
    "error:",
    ":",
    "\n",
    "\r",
    "\r\n",
    "[DONE]",
    '{"a":',
    "1}",
    "[",
)


@given(texts(*SSE, "\ufeff").map(str.encode) | st.binary(), cuts)
def test_any_bytes_are_events_or_a_fault_however_they_are_cut(data, cuts):
    assert events(data, cuts) == events(data, [])


@settings(max_examples=50)
@given(st.lists(st.dictionaries(st.text(), st.text(), max_size=2), max_size=3), cuts, st.data())
def test_events_survive_any_line_end_and_any_cut(sent, cuts, data):
    end, indent = (
        data.draw(st.sampled_from(["\n", "\r\n", "\r"])),
        data.draw(st.none() | st.just(1)),
    )
    lines = []
    for event in sent:
        text = json.dumps(event, indent=indent, ensure_ascii=False)
        lines += [": ping", *(f"data: {line}" for line in text.split("\n")), ""]
    body = "".join(line + end for line in lines).encode()
    assert events(body, cuts) == events(body, range(len(body))) == sent


words = st.sampled_from(["type", "array", "object", "properties", "items", "anyOf", "$ref", "#"])
values = st.recursive(
    st.none() | words | st.sampled_from(["[1]", '{"type": "[]"}', "[", "path", "file_path"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=60)
@given(values, values)
def test_mending_takes_any_schema_and_leaves_nothing_more_to_mend(schema, value):
    specs = {"a": ToolSpec("a", "", {"properties": {"type": schema}})}
    mended = mend(ToolCall("1", "A", json.dumps({"type": value})), specs)
    assert mend(mended, specs) is mended
