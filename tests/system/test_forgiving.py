"""A model's habits and near misses cost it no turn, or at least tell it what to do next."""

import json

import pytest

from effectagent import Agent, allow, deny, run_pure, tool
from effectagent.coding.tools.files import edit, read
from effectagent.domain import ToolCall, ToolSpec
from effectagent.features.mending import mend
from effectagent.testing import MemoryFiles, ScriptedModel, ScriptedShell, doubles
from effectagent.testing import call as reply
from effectagent.tool_names import BUILTIN, builtin
from tests.system.harness import call, fill


@tool
def stock(items: list[str], note: str = "", where: dict[str, int] | None = None) -> int:
    return len(items)


BOX = {"type": "object", "properties": {"sizes": {"type": ["array", "null"]}}}
TAKES = {"box": {"$ref": "#/$defs/box"}, "loop": {"$ref": "#/properties/loop"}, "any": {}}
SPECS = {name: builtin(name).spec for name in BUILTIN} | {"stock": stock.spec}
SPECS |= {name: ToolSpec(name, "", {}) for name in ("Ping", "ping")}
SPECS["pack"] = ToolSpec("pack", "", {"properties": TAKES, "$defs": {"box": BOX}})


@pytest.mark.parametrize(
    "name",
    [
        *("Stock", "STOCK", " stock\n", "stock()", "stockstock", "stock<|channel|>commentary"),
        *("functions.stock", "functions.stock:0", "default_api.stock", "functions.stock<|call|>"),
    ],
)
def test_a_name_with_one_reading_is_mended(name):
    assert mend(ToolCall("1", name), SPECS) == ToolCall("1", "stock")


@pytest.mark.parametrize("name", ["PING", "stok", "other.stock", "stockread", "", "stock(x=1)"])
def test_any_other_name_is_left(name):
    assert mend(ToolCall("1", name), SPECS).name == name


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("read", {"filePath": "a"}, {"path": "a"}),
        ("read", {"file_path": "a", "path": "a"}, {"path": "a"}),
        ("read", {"file_path": "a", "path": "b"}, None),
        ("read", {"path": "a", "description": "x"}, None),
        (
            "edit",
            {"file_path": "a", "old_string": "b", "newString": "c", "replace_all": True},
            {"path": "a", "old": "b", "new": "c", "all": True},
        ),
        ("task", {"subagent_type": "a", "description": "b"}, {"agent": "a", "description": "b"}),
        ("bash", {"command": "ls", "description": "List."}, {"command": "ls"}),
        (
            "grep",
            {"-i": True, "-C": 2, "include": "*"},
            {"ignore_case": True, "context": 2, "glob": "*"},
        ),
        ("grep", {"pattern": "a", "-n": True, "output_mode": "content"}, {"pattern": "a"}),
        ("grep", {"pattern": "a", "output_mode": "count", "multiline": True}, None),
        ("stock", {"note": "completed", "activeForm": "a"}, None),
        ("write", {"path": "a", "content": "[1]"}, None),
        ("stock", {"items": '["a"]', "note": '["a"]'}, {"items": ["a"], "note": '["a"]'}),
        ("stock", {"where": '{"a": 1}'}, {"where": {"a": 1}}),
        ("stock", {"items": "[a", "where": "[1]"}, None),
        ("pack", {"box": '{"sizes": "[1]"}'}, {"box": {"sizes": [1]}}),
        ("pack", {"loop": "[1]", "any": "[1]"}, None),
    ],
)
def test_arguments_are_mended_only_where_there_is_one_reading(name, given, meant):
    written = ToolCall("1", name, json.dumps(given))
    mended = mend(written, SPECS)
    assert json.loads(mended.arguments) == meant if meant else mended is written


@pytest.mark.parametrize("text", ['"{\\"path\\": \\"a\\"}"', '```json\n{"path": "a"}\n```'])
def test_wrapped_arguments_are_unwrapped(text):
    assert mend(ToolCall("1", "read", text), SPECS).arguments == '{"path": "a"}'


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ('{}{"path": "a"}', {"path": "a"}),
        ('{"path": "a"}\n{"path":"a"}{}', {"path": "a"}),
        ("{}{}", {}),
        ('{"path": "a"}{"path": "b"}', None),
        ('{"limit": 1}{"limit": true}', None),
        ('{"path": "a"}{"pa', None),
        (r'{"path": "a\ud83d \ude00"}', {"path": "a\ufffd \ufffd"}),
        (r'{"path": "a\ud83d\ude00"}', None),
    ],
)
def test_arguments_that_a_stream_repeated_or_cut_in_an_emoji_are_mended(text, meant):
    mended = mend(written := ToolCall("1", "read", text), SPECS)
    assert mended is written if meant is None else json.loads(mended.arguments) == meant


def results(*calls, rules=()):
    model = ScriptedModel(*calls, "Done.")
    agent = Agent(tools=["*"], permissions=[allow("*"), *rules])
    files = MemoryFiles({"a": "one", "b": "two"})
    run_pure(agent.ask("Go."), doubles(model, files=files, shell=ScriptedShell({}))).unwrap()
    return [request.messages[-1].text for request in model.requests[1:]]


def test_the_rules_judge_the_mended_call():
    calls = reply("Read", file_path="a"), reply("READ", filePath="b")
    one, two = results(*calls, rules=[deny("read:b")])
    assert one == "1\tone" and two.startswith("Permission denied")


def test_write_says_when_it_replaced_what_was_never_read():
    writes = [reply("write", path=path, content=str(n)) for n, path in enumerate("abbc")]
    found = results(reply("read", path="./a"), *writes)
    assert ["not read" in text for text in found[1:]] == [False, True, False, False]


@pytest.mark.parametrize(
    ("old", "hint"),
    [
        ("total = price * 2", "It has U+00A0 NO-BREAK SPACE where you wrote 1 space."),
        ("def f():\n    return 1", "It has 1 tab where you wrote 4 spaces."),
        ("it's done", "U+2019 RIGHT SINGLE QUOTATION MARK where you wrote U+0027"),
        ("last word\nend", "It has 2 spaces where you wrote nothing."),
        ("café noir", "COMBINING ACUTE ACCENT"),
        ("def f():\n\treturn 2", "numbers. The nearest match:\n2\tdef f():\n3\t\treturn 1"),
    ],
)
def test_a_failed_edit_shows_the_nearest_match(tmp_path, old, hint):
    lines = ["total =\xa0price * 2", "def f():", "\treturn 1", "# Now it’s done."]
    lines += ["last word  ", "end", "un cafe\u0301 noir"]
    fill(tmp_path, {"a": "\r\n".join(lines)})
    assert hint in call(edit, tmp_path, path="a", old=old, new="x").text


def test_a_failed_edit_of_text_that_repeats_itself_gets_its_hint(tmp_path):
    fill(tmp_path, {"a": "  0\n" * 5000})  # Compared whole, this takes minutes.
    said = call(edit, tmp_path, path="a", old="0\n" * 1000, new="x").text
    assert "It has 2 spaces where you wrote nothing." in said


def test_a_failed_edit_quotes_nothing_unlike_it_and_nothing_unreadable(tmp_path):
    fill(tmp_path, {"a": "key = 12345"})
    assert "12345" in call(edit, tmp_path, path="a", old="key = 0", new="x").text
    assert "12345" not in call(edit, tmp_path, path="a", old="a key is not here", new="x").text
    assert "12345" not in call(edit, tmp_path, deny("read"), path="a", old="key = 0", new="x").text


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("Shot 9.41 AM.png", "Did you mean Shot 9.41\u202fAM.png? It has U+202F NARROW NO-BREAK"),
        ("src/mian.py", "Did you mean src/main.py?"),
        ("Src/main.py", "Did you mean src/main.py?"),
        ("src/other.rs", "Look for it with glob."),
        ("payrol.csv", "Look for it with glob."),
    ],
)
def test_a_missing_path_suggests_the_nearest_name_that_may_be_read(tmp_path, path, hint):
    names = ["Shot 9.41\u202fAM.png", "Shot 9.42\u202fAM.png", "src/main.py", "payroll.csv"]
    fill(tmp_path, dict.fromkeys(names, ""))
    assert hint in call(read, tmp_path, deny("read:payroll.csv"), path=path).text


def test_another_products_to_do_list_and_subagent_are_ours():
    todos = [
        {"content": "Mix", "status": "completed", "activeForm": "Mixing"},
        {"content": "completed", "status": "in_progress", "activeForm": "Baking"},
    ]
    model = ScriptedModel(reply("TodoWrite", todos=todos), "Done.")
    run_pure(Agent(tools=["todo"]).ask("Go."), doubles(model)).unwrap()
    assert model.requests[-1].messages[-1].text == "To-do list:\n[x] Mix\n[>] completed"
    assert [mend(ToolCall("1", "Agent"), specs).name for specs in (SPECS, {})] == ["task", "Agent"]
