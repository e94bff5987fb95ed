"""Tool schemas as people and MCP servers write them, and schemas for the answer."""

import json
from dataclasses import dataclass

import pytest
from attrs import evolve
from jsonschema import Draft202012Validator

from effectagent.backends.providers import schemas
from effectagent.domain import ModelError, ToolSpec
from effectagent.features.function_tools.output import Output
from tests.providers.support import TOOLS, Heard, complete, each_api, info, play
from tests.standins.chat import ChatServer
from tests.standins.messages import MessagesServer
from tests.standins.responses import ResponsesServer
from tests.standins.server import in_turn

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
NARROW = {"type", "description", "properties", "required", "items", "enum", "anyOf"}


def having(required=None, **properties):
    return {"type": "object", "properties": properties} | (
        {"required": required} if required else {}
    )


# Each schema, with arguments that it was meant to take.
ODD = [
    ({}, {}),
    (None, {}),
    ({"type": "object"}, {}),
    ({"type": "object", "properties": None, "required": None, "description": None}, {}),
    ({"type": "object", "properties": []}, {}),
    ({"properties": {"a": TEXT}, "required": ["a", "a"]}, {"a": "x"}),
    (having(a={"type": "array"}), {"a": [1, "x"]}),
    (having(a={"type": "array", "items": {"description": "Any."}}), {"a": [{}, True]}),
    (having(a={"type": ["array", "null"], "items": None}), {"a": None}),
    (having(a={"anyOf": [{"type": "array", "items": {"type": "array"}}, TEXT]}), {"a": [[1]]}),
    (having(a={"type": "array", "items": [TEXT, NUMBER]}), {"a": ["x", 1]}),
    (having(a={"type": "array", "prefixItems": [TEXT, NUMBER], "items": False}), {"a": ["x", 1]}),
    (having(a=True, b="string", c={"type": "any"}), {"a": 1, "b": "x", "c": []}),
    (having(a={"type": "dict"}, b={"type": "STRING", "required": True}), {"a": {}, "b": "x"}),
    (having(a={"type": "number", "maximum": float("inf"), "exclusiveMinimum": True}), {"a": 1}),
    (having(a={"type": "string", "pattern": r"^\p{L}+$", "enum": []}), {"a": "é"}),
    (having(a={"enum": [1, "two", None]}, b={"const": "x"}), {"a": 1, "b": "x"}),
    (having(items=TEXT, type=NUMBER, required=["items"]), {"items": "x", "type": 1}),
    ({"$ref": "#/$defs/A", "$defs": {"A": having(a={"type": "array"})}}, {"a": []}),
    ({"oneOf": [having(["a"], a=TEXT), having(["a", "b"], a=NUMBER, b=TEXT)]}, {"a": "x"}),
    ({"allOf": [having(["a"], a=TEXT), having(b=TEXT)]}, {"a": "x", "b": "y"}),
    (having(a=TEXT, b=TEXT) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": "x"}),
    (having(a={"type": "object", "anyOf": [having(b=TEXT), {"required": ["c"]}]}), {"a": {"c": 1}}),
    ({"anyOf": [having(a=TEXT, b={"$ref": "#/anyOf/0/properties/a"})]}, {"b": "x"}),
    (having(a={"allOf": [{"$ref": "#/properties/b"}]}, b=NUMBER), {"a": 1}),
    (having(a={"type": "array", "items": {"$ref": "#"}}), {"a": [{"a": [{"a": []}]}]}),
]


def nodes(schema):
    yield schema
    inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    inner += [*schema.get("anyOf", ()), *([schema["items"]] if "items" in schema else [])]
    for part in inner:
        yield from nodes(part)


def sent(server, program_tools, heard=None, model=None, times=1, **fields):
    def program():
        for _ in range(times):
            yield from complete(server, tools=program_tools, model=model, **fields)

    play(server, program, heard)
    return server.requests[-1]


@pytest.mark.parametrize(
    ("api", "model"),
    [(ChatServer, None), (ResponsesServer, None), (MessagesServer, None), (ChatServer, "gemini/g")],
)
def test_each_odd_schema_goes_out_in_a_form_that_takes_what_it_took(api, model):
    tools = tuple(ToolSpec(f"t{at}", "Odd.", schema) for at, (schema, _) in enumerate(ODD))
    with api() as server:
        got = sent(server, tools, model=model).tools
    for spec, (_, arguments) in zip(got, ODD, strict=True):
        schema = spec.parameters
        Draft202012Validator.check_schema(schema)
        Draft202012Validator(schema).validate(arguments)
        assert (schema["type"], type(schema["properties"])) == ("object", dict)
        assert not schema.keys() & {"anyOf", "oneOf", "allOf", "$ref", "enum", "not"}
        for node in nodes(schema):
            assert "items" in node or "array" not in node.get("type", "")
            if model:
                assert node.keys() <= NARROW
                assert node.get("items", TEXT).keys() & {"type", "anyOf"}
                assert isinstance(node.get("type", ""), str)
                assert not {"type", "anyOf"} <= node.keys()
                assert all(isinstance(value, str) for value in node.get("enum", ()))
                assert set(node.get("required", ())) <= node.get("properties", {}).keys()


def test_a_sound_schema_is_unchanged_and_its_narrow_form_says_the_rest_in_words():
    schema = having(["n"], n=NUMBER | {"description": "Loaves.", "minimum": 1, "default": None})
    assert schemas.plain(schema | {"additionalProperties": False}) == schema | {
        "additionalProperties": False
    }
    told = NUMBER | {"description": 'Loaves. {"minimum": 1, "default": null}'}
    assert schemas.narrow(schema) == having(["n"], n=told)


def nested(depth):
    return having(a=nested(depth - 1)) if depth else TEXT


def test_a_schema_has_limits_of_depth_and_of_size():
    assert schemas.narrow(nested(schemas.MAX_DEPTH)) == nested(schemas.MAX_DEPTH)
    with pytest.raises(schemas.Unfit, match="more than 64 deep"):
        schemas.plain(nested(schemas.MAX_DEPTH + 1))
    with pytest.raises(schemas.Unfit, match="too large"):
        schemas.narrow(having(**{f"p{n}": TEXT for n in range(schemas.MAX_PARTS)}))


@each_api
def test_a_tool_that_has_no_form_is_left_out_with_one_warning(api):
    bad = [
        TEXT,
        having(a={"$ref": "#/$defs/Gone"}),
        having(a={"$ref": "other.json"}),
        {"$ref": "#"},
    ]
    tools, heard = [ToolSpec(f"bad{at}", "", schema) for at, schema in enumerate(bad)], Heard()
    with api() as server:
        assert [t.name for t in sent(server, (*tools, *TOOLS), heard, times=2).tools] == ["look"]
        assert sent(server, tuple(tools), allow_calls=False).tools == ()
    assert len(heard.warnings) == 4
    assert "tool bad1, as its schema refers to '#/$defs/Gone'" in heard.warnings[1]


@pytest.mark.parametrize(
    "words",
    [
        "Invalid schema for function 'Odd': it has a keyword that we do not know.",
        "tools.1.custom.input_schema.properties: Property keys should match a pattern",
        "* GenerateContentRequest.tools[0].function_declarations[1].parameters: bad field",
        "Invalid 'tools[1].function.parameters'.",
    ],
)
@pytest.mark.parametrize(("hated", "names"), [("uri", ["look", "Odd"]), ("$top", ["look"])])
def test_a_tool_that_the_server_refuses_is_narrowed_and_else_left_out(words, hated, names):
    odd, heard = ToolSpec("Odd", "", having(**{"$top": TEXT | {"format": "uri"}})), Heard()
    refuse = lambda seen: ModelError(words) if f'"{hated}"'.encode() in seen.raw else "Hi."  # noqa: E731
    with ChatServer(refuse) as server:
        assert [t.name for t in sent(server, (*TOOLS, odd), heard, times=3).tools] == names
    assert (len(server.requests), len(heard.warnings)) == (6 - len(names), 2 - len(names))


def test_a_refusal_that_names_no_tool_narrows_them_all():
    words = "tools.function.parameters is not a valid moonshot flavored json schema"
    tool = evolve(TOOLS[0], parameters=having(a={"type": ["string", "null"]}))
    with ChatServer(in_turn(ModelError(words), "Hi.")) as server:
        schema = sent(server, (tool,)).tools[0].parameters
    assert schema == having(a={"anyOf": [TEXT, {"type": "null"}]})


@dataclass
class Paid:
    cents: int


@dataclass
class Owed:
    cents: int


ANSWER = having(["n"], n={"$ref": "#/$defs/N"}) | {"$defs": {"N": NUMBER}}
CLOSED = having(["n"], n=NUMBER) | {"additionalProperties": False}
STRICT = {"name": "answer", "schema": CLOSED, "strict": True}


@pytest.mark.parametrize(
    ("api", "field", "form"),
    [
        (ChatServer, "response_format", {"type": "json_schema", "json_schema": STRICT}),
        (ResponsesServer, "text", {"format": {"type": "json_schema", **STRICT}}),
        (MessagesServer, "output_config", {"format": {"type": "json_schema", "schema": CLOSED}}),
    ],
)
def test_the_answer_is_held_to_its_schema_where_that_costs_no_tool(api, field, form):
    with api() as server:
        assert sent(server, (), output_schema=ANSWER).body[field] == form
        beside = field in sent(server, TOOLS, output_schema=ANSWER).body
        assert beside == info(server).unwrap().structured_output == (api is not ChatServer)
        assert field not in sent(server, (), output_schema={"type": "array"}).body
        assert field not in sent(server, (), output_schema=ANSWER, purpose="summary").body
        for kind in list[Paid], Paid | Owed:
            form = sent(server, (), output_schema=Output(kind).schema).body[field]
            assert '"cents"' in json.dumps(form) and '"strict": false' not in json.dumps(form)


def test_a_schema_with_no_strict_form_loses_none_of_its_freedom():
    optional, open = having(n=NUMBER), having(["n"], n={"type": "object"})
    with ResponsesServer() as server:
        for schema in (optional, open):
            form = sent(server, (), output_schema=schema).body["text"]["format"]
            assert (form["schema"], form["strict"]) == (schema, False)
    with MessagesServer() as server:
        assert "output_config" not in sent(server, (), output_schema=open).body


def test_the_schema_shares_its_field_with_settings():
    def program():
        yield from complete(server, output_schema=ANSWER)

    with MessagesServer() as server:
        play(server, program, settings={"anthropic": {"output_config": {"effort": "low"}}})
    assert server.requests[0].body["output_config"].keys() == {"effort", "format"}


@each_api
def test_a_schema_that_is_refused_is_given_up_once(api):
    heard = Heard()
    with api(
        in_turn(ModelError("This model does not support structured outputs."), "{}")
    ) as server:
        sent(server, (), heard, times=2, output_schema=ANSWER)
    assert ["json_schema" in json.dumps(s.body) for s in server.requests] == [True, False, False]
    assert len(heard.warnings) == 1
