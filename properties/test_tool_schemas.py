"""Whatever an MCP server calls a schema, it gets a form that can be sent, or a reason."""

import json
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from effectagent.backends.providers import schemas

WORDS = ["type", "properties", "required", "items", "prefixItems", "anyOf", "oneOf", "allOf"]
WORDS += ["$ref", "$defs", "enum", "const", "description", "additionalProperties", "pattern", "a"]
LEAVES = [None, True, False, 1, float("nan"), "object", "array", "string", "a", "(", {}, []]
LEAVES += ["#", "#/properties/a", "#/$defs/a", "#/anyOf/0"]
JUNK = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=25,
)


@given(st.dictionaries(st.sampled_from(WORDS), JUNK, max_size=4))
def test_any_schema_becomes_an_object_or_is_unfit_and_is_itself_unchanged(schema):
    before = repr(schema)
    for form in (schemas.plain, schemas.narrow, schemas.closed):
        for whole in (schema, {"properties": {"a": schema}}):
            with suppress(schemas.Unfit):
                sent = json.loads(json.dumps(form(whole), allow_nan=False))
                assert (sent["type"], type(sent["properties"])) == ("object", dict)
                assert not sent.keys() & {"anyOf", "oneOf", "allOf", "$ref"}
    assert repr(schema) == before
