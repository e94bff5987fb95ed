"""Any ordinary Python function is a tool, and any hint has a schema, a check and a JSON form."""

from __future__ import annotations

import enum
import functools
import itertools
import json
import math
import re
import subprocess
import sys
from array import array
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
)

import attrs
import msgspec
import pydantic
import pytest
from jsonschema import validate
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, HttpUrl, StringConstraints
from typing_extensions import Doc, TypeAliasType

from effectagent import Agent, external, tool
from effectagent.domain import Image, ToolCall
from effectagent.features.function_tools.schema import Shape
from effectagent.kernel import sleep
from effectagent.testing import call
from tests.support import Bench

if TYPE_CHECKING:
    from sqlite3 import Connection

    from effectagent import ToolContext

T = TypeVar("T")


def even(number):
    if number % 2:
        raise ValueError("it is odd")
    return number


Even = Annotated[int, AfterValidator(even)]
Lower = Annotated[str, StringConstraints(to_lower=True, max_length=3)]


class Side(enum.Enum):
    LEFT, RIGHT = "left", "right"


class Rate(float, enum.Enum):
    LOW = 0.5


@dataclass
class Order:
    count: Even
    at: datetime | None = None
    notes: list[str] = field(default_factory=list)
    price: int = Field(1, gt=0)


@attrs.frozen
class Crate:
    count: Even
    weight: Annotated[int, msgspec.Meta(ge=0), Field(description="In kg.")] = 0


class Row(TypedDict):
    counts: list[Even]
    name: NotRequired[Lower]


class Pair(NamedTuple):
    count: Even


@dataclass
class Page(Generic[T]):
    items: list[T]
    size: Even


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class EvenBox(Box[Even]): ...


@dataclass
class Tree:
    kids: list[Tree]


@pydantic.dataclasses.dataclass
class Checked:
    count: int

    @pydantic.field_validator("count")
    @classmethod
    def _even(cls, count):
        return even(count)


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    pups: list[Dog] = []


class Home(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    since: int = Field(0, alias="Since")


@dataclass
class Add:
    parts: list[Add | Multiply | int]


@dataclass
class Multiply:
    parts: list[Add | Multiply | int]


class Renamed(msgspec.Struct, rename="camel", tag=True):
    made_at: datetime
    count: Even = 0


@dataclass
class Leaf:
    side: Literal[Side.LEFT]
    size: Annotated[int, msgspec.Meta(gt=0)]


@dataclass
class Fork:
    side: Literal["both"]
    parts: list[Annotated[Leaf | Fork, Field(discriminator="side")]]


@attrs.define
class Hidden:
    _key: int
    _uses: int = 0


class Boxed(TypedDict):
    item: int


class Aliased(BaseModel):
    size: int = Field(0, validation_alias="Size")


def forked(size):
    return {"side": "both", "parts": [{"side": "left", "size": size}]}


FORK, SIDE = Fork("both", [Leaf(Side.LEFT, 1)]), pydantic.Discriminator(lambda data: data["side"])
TAGGED = Annotated[Leaf, pydantic.Tag("left")] | Annotated[Fork, pydantic.Tag("both")]
NOON, WHEN = "2030-01-02T12:00:00Z", datetime(2030, 1, 2, 12, tzinfo=UTC)
SUM = {"type": "Add", "parts": [1, {"type": "Multiply", "parts": [2]}]}
STRUCT = {"type": "Renamed", "madeAt": NOON}
PUP = {"kind": "dog", "pups": [{"kind": "dog"}]}
DOG = Dog(kind="dog", pups=[Dog(kind="dog")])
CASES = [  # A hint, data that fits, its value, and data that does not fit.
    (Even, 2, 2, 3),
    (Lower, "ABC", "abc", "ABCD"),
    (Annotated[Decimal, Field(decimal_places=2)], "1.25", Decimal("1.25"), "1.255"),
    (Annotated[Decimal, Field(gt=0)], 0.1, Decimal("0.1"), 0),
    (Annotated[str, BeforeValidator(str.strip), Field(pattern="^(?!b)")], " a", "a", " b"),
    (Annotated[str, Field(pattern="^[a-z]+$")], "a", "a", "a\n"),
    (Annotated[int | None, Field(gt=0)], None, None, 0),
    (dict[Lower, Even | None], {"A": 2}, {"a": 2}, {"a": 1}),
    (tuple[Even, ...], [2], (2,), [1]),
    (Even | str, "a", "a", 1),
    (datetime, NOON, WHEN, "soon"),
    (Iterable[int], [1], [1], ["a"]),
    (Collection[Even], [2], [2], [1]),
    (Annotated[datetime, msgspec.Meta(tz=True)], NOON, WHEN, NOON[:-1]),
    (tuple[Even, bytes], [2, "aGk="], (2, b"hi"), [2, "!"]),
    (TypeAliasType("Sum", Add) | Multiply, SUM, Add([1, Multiply([2])]), {"parts": []}),
    (deque[int], [1], deque([1]), ["a"]),
    (dict[str, object], {"a": [1]}, {"a": [1]}, 1),
    (HttpUrl, "https://example.com/", HttpUrl("https://example.com/"), "a"),
    (Path, "a/b", Path("a/b"), 1),
    (Rate, 0.5, Rate.LOW, 1),
    (Literal[Rate.LOW], 0.5, Rate.LOW, 1),
    (Literal[Side.LEFT], "left", Side.LEFT, "right"),
    (Literal[1.5, True], 1.5, 1.5, 2),
    (NewType("Count", Even), 2, 2, 1),
    (TypeAliasType("Counts", list[Even]), [2], [2], [1]),
    (list[pydantic.JsonValue], [{"a": [1]}], [{"a": [1]}], 1),
    (Order, {"count": 2, "at": NOON}, Order(2, WHEN, [], 1), {"count": 2, "price": 0}),
    (list[Crate], [{"count": 2}], [Crate(2)], [{"count": 1}]),
    (Annotated[list[Crate], Field(min_length=1)], [{"count": 2}], [Crate(2)], []),
    (Crate, {"count": 2, "weight": 1}, Crate(2, 1), {"count": 2, "weight": -1}),
    (Row, {"counts": [2]}, {"counts": [2]}, {"counts": [1]}),
    (Pair, [2], Pair(2), [1]),
    (Page[Lower], {"items": ["A"], "size": 2}, Page(["a"], 2), {"items": ["abcd"], "size": 2}),
    (EvenBox, {"item": 2}, EvenBox(2), {"item": 1}),
    (Tree | Box, {"type": "Tree", "kids": [{"kids": []}]}, Tree([Tree([])]), {"kids": 1}),
    (Annotated[Path, "Where."], "a", Path("a"), 1),
    (Annotated[bytes, Field(max_length=2)], "aGk=", b"hi", "aGlo"),
    (Decimal, "1.50", Decimal("1.50"), "NaN"),
    (list[Decimal | None], ["1", None], [1, None], ["-inf"]),
    (tuple[Even, Box[Decimal]], [2, {"item": "1"}], (2, Box(1)), [2, {"item": "sNaN"}]),
    (Checked, {"count": 2}, Checked(2), {"count": 1}),
    (Home, {"pet": PUP, "Since": 1}, Home(pet=DOG, Since=1), {"pet": {}}),
    (Annotated[Cat | Dog, Field(discriminator="kind")], PUP, DOG, {"kind": "fox"}),
    (Annotated[Leaf | Fork | None, Field(discriminator="side")], forked(1), FORK, forked(0)),
    (Annotated[TAGGED, SIDE], forked(1), FORK, forked(0)),
    (Hidden, {"_key": 1, "_uses": 2}, Hidden(1, 2), {"_key": "a"}),
    (tuple[Even, Hidden], [2, {"_key": 1, "_uses": 2}], (2, Hidden(1, 2)), [2, {}]),
    (Box | Boxed, {"type": "Boxed", "item": 1}, {"item": 1}, {"item": 1}),
    (Aliased, {"Size": 1}, Aliased(Size=1), {"Size": "a"}),
    (Add | Multiply, SUM, Add([1, Multiply([2])]), {"parts": []}),
    (Renamed, STRUCT, Renamed(WHEN), {**STRUCT, "count": 1}),
]


@pytest.mark.parametrize(("hint", "good", "value", "bad"), CASES)
def test_a_hint_is_enforced_for_a_tool_and_for_an_answer(hint, good, value, bad):
    got = []

    async def take(it):
        got.append(it)

    take.__annotations__["it"] = hint
    bench = Bench([call("take", it=bad), call("take", it=good)], "Done.")
    bench.ask(tools=[take])
    assert got == [value] and bench.results()[0].text.startswith("Invalid arguments")
    schema = tool(take).spec.parameters
    validate({"it": good}, schema)
    assert set(re.findall(r"#/\$defs/(\w+)", json.dumps(schema))) == set(schema.get("$defs", ()))
    bench = Bench(json.dumps(bad), json.dumps(good))
    answer = bench.run(Agent().ask("?", output=hint)).unwrap()
    assert (answer.value, answer.steps) == (value, 2)


@pytest.mark.parametrize(("hint", "value"), [(case[0], case[2]) for case in CASES])
def test_a_value_comes_back_from_its_data(hint, value):
    shape = Shape(hint)
    data = json.loads(shape.encode(value))
    assert json.loads(json.dumps(data)) == data and shape.decode(json.dumps(data)) == value


LONG = "12345678901234567890.123456789"
Price = Annotated[Decimal, Field(gt=0)]


class Bill(BaseModel, strict=True):
    total: Annotated[Decimal, pydantic.WithJsonSchema({"type": "number"})]
    parts: list[Bill] = []


@dataclass
class Payment:
    amount: Decimal
    at: datetime | None = None


@pytest.mark.parametrize(
    ("hint", "text", "value"),
    [
        (Price, LONG, Decimal(LONG)),
        (Price, LONG[:20], Decimal(LONG[:20])),
        (Price, "1e-400", Decimal("1e-400")),
        (dict[str, Price | None], f'{{"a": {LONG}}}', {"a": Decimal(LONG)}),
        (Payment | Add, f'{{"type": "Payment", "amount": {LONG}}}', Payment(Decimal(LONG))),
        (
            Bill,
            f'{{"total": 1, "parts": [{{"total": {LONG}}}]}}',
            Bill(total=Decimal(1), parts=[Bill(total=Decimal(LONG))]),
        ),
        (
            tuple[Price, float, Any],
            f"[{LONG}, {LONG}, {LONG}]",
            (Decimal(LONG), *[float(LONG)] * 2),
        ),
        (pydantic.StrictFloat, LONG, float(LONG)),
    ],
)
def test_a_decimal_that_is_sent_as_a_number_keeps_its_digits(hint, text, value):
    got = []

    def take(it, count: int = 1):
        got.append(it)

    take.__annotations__["it"] = hint
    calls = [ToolCall(rest, "take", f'{{"it": {text}, "count": {rest}}}') for rest in ("1", "null")]
    Bench(calls, "Done.").ask(tools=[take])
    assert got == [value, value]
    assert Bench(text).run(Agent().ask("?", output=hint)).unwrap().value == value


def test_the_limits_of_a_decimal_see_all_its_digits():
    cents = Shape(Annotated[Decimal, Field(decimal_places=2)])
    assert "2 decimal places" in cents.parse("1.000000000000000000001").failure()
    assert cents.parse("1e" + "9" * 30).failure()


def test_a_decimal_that_is_no_number_can_still_be_stored():
    shape = Shape(Decimal)
    assert shape.decode(shape.encode(Decimal("NaN"))).is_nan()


def test_notes_and_defaults_as_people_write_them_give_a_schema_that_is_json():
    def find(
        city: Annotated[str, Doc("Where.")],
        day: Annotated[int, "When."] | None = None,
        radius: float = math.inf,
    ): ...

    fields = json.loads(json.dumps(tool(find).spec.parameters, allow_nan=False))["properties"]
    assert [each.get("description") for each in fields.values()] == ["Where.", "When.", None]


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def test_what_wraps_a_tool_keeps_its_options_and_its_fixed_keywords():
    asked = []

    @tool(name="get", repeatable=True, needs=lambda host, side: asked.append((host, side)) or [])
    async def fetch(side: Side, host: str = "a"):
        return host

    fixed = logged(functools.update_wrapper(functools.partial(fetch, host="b"), fetch))
    for wrapped in (tool(timeout=3)(fetch), logged(fetch), fixed):
        bench = Bench(call("get", side="left"), "Done.")
        bench.ask(tools=[wrapped])
        assert tool(wrapped).spec.repeatable and not tool(wrapped).spec.description
        assert asked.pop() == (bench.results()[0].text, Side.LEFT)
    assert list(tool(fixed).spec.parameters["properties"]) == ["side"]
    fixed.__name__ = "get_b"
    assert tool(fixed).spec.name == "get_b"


def test_a_field_that_is_set_after_init_comes_back_too():
    @dataclass
    class Ticket:
        at: datetime
        serial: int = field(init=False, default_factory=itertools.count().__next__)

    ticket, shape = Ticket(WHEN), Shape(Ticket)
    assert shape.decode(shape.encode(ticket)) == ticket


def test_schemas_and_errors_say_what_is_wanted():
    assert Shape(datetime).schema == {"type": "string", "format": "date-time"}
    assert Shape(deque[int]).schema == {"type": "array", "items": {"type": "integer"}}
    assert Shape(Crate).schema["properties"]["weight"] == {
        "type": "integer",
        "minimum": 0,
        "description": "In kg.",
        "default": 0,
    }
    problem = Shape(list[Row]).parse('[{"counts": [2, 3]}]').failure()
    assert problem == "Value error, it is odd - at `$[0].counts[1]`"
    with pytest.raises(TypeError, match=r"not data.*Bench"):
        Shape(list[Bench])
    with pytest.raises(TypeError, match=r"not data.*Iterator"):
        Shape(list[Iterator[int]])
    with pytest.raises(TypeError, match="Bench has no JSON form"):
        Shape(Any).encode([Bench()])


class Shop:
    def __init__(self, units):
        self.units = units

    @tool(repeatable=True)
    def stock(self, item: str) -> Connection:
        """Count an item."""
        return f"{self.units} {item}"

    @tool
    @classmethod
    def kind(cls, context: ToolContext[Connection]):
        return f"{cls.__name__} {context.key}"


def test_a_method_is_a_tool_of_its_object():
    shop = Shop(3)
    assert shop.stock.spec.repeatable and shop.stock.spec.description == "Count an item."
    assert Shop(4).stock("nails") == Shop.stock(Shop(4), "nails") == "4 nails"
    bench = Bench([call("stock", item="nails"), call("kind")], "Done.")
    bench.ask(tools=[shop.stock, Shop.kind])
    assert [result.text for result in bench.results()] == ["3 nails", "Shop 1.2"]
    with pytest.raises(TypeError, match="is a method"):
        Agent(tools=[Shop.stock])


def test_a_factory_names_its_tools():
    @dataclass
    class Key:
        id: int

    def find(table: str, key: Key, /, limit: int = 1) -> Connection:
        return f"{table} {key.id} {limit}"

    class Finder:
        """Find things."""

        def __call__(self): ...

    users = functools.partial(find, "users")
    users.__name__, users.__doc__, find.__name__ = "find_users", "Find users.", "find_any"
    specs = [tool(each).spec for each in (users, find, Finder())] + [external(find).spec]
    assert [spec.name for spec in specs] == ["find_users", "find_any", "Finder", "find_any"]
    assert [spec.description for spec in specs] == ["Find users.", "", "Find things.", ""]
    bench = Bench(call("find_users", key={"id": 7}), "Done.")
    bench.ask(tools=[users])
    assert bench.results()[0].text == "users 7 1"


def test_a_parameter_whose_type_is_missing_is_named():
    def query(database: Connection): ...

    with pytest.raises(TypeError, match=r"tool query: .*Connection.* must be imported"):
        tool(query)


class Shot(BaseModel, arbitrary_types_allowed=True):
    views: list[Image]
    at: datetime = WHEN


class Frame(msgspec.Struct, rename="camel", tag=True):
    first_view: Image


def test_pictures_anywhere_in_a_result_are_pictures():
    one, two = Image("image/png", b"1"), Image("image/png", b"2")
    results = [[one, two], {"page": Page([one], 2)}, {"media_type": "a"}]
    results += [[one, Shot(views=[two])], Frame(one)]
    bench = Bench([call("shoot", n=n) for n in range(5)], "Done.")

    def shoot(n: int):
        return results[n]

    bench.ask(tools=[shoot])
    assert [(result.text, result.images) for result in bench.results()] == [
        ('["[picture 1]","[picture 2]"]', (one, two)),
        ('{"page":{"items":["[picture 1]"],"size":2}}', (one,)),
        ('{"media_type":"a"}', ()),
        (f'["[picture 1]",{{"views":["[picture 2]"],"at":"{NOON}"}}]', (one, two)),
        ('{"type":"Frame","firstView":"[picture 1]"}', (one,)),
    ]


def test_a_result_has_the_fields_at_their_defaults_and_no_private_ones():
    @dataclass
    class Search:
        words: str
        limit: int = 10

    @attrs.define
    class Client:
        host: str
        _token: str

    def echo(search: Search):
        return search, Client("a", "secret")

    bench = Bench(call("echo", search={"words": "rye"}), "Done.")
    bench.ask(tools=[echo])
    assert bench.results()[0].text == '[{"words":"rye","limit":10},{"host":"a"}]'


def test_a_result_keeps_its_numbers_and_names_and_leaves_out_what_its_class_excludes():
    @pydantic.dataclasses.dataclass
    class User:
        name: str
        password: str = Field(exclude=True)

    class Cents(int): ...

    results = [[User("a", "secret")], [array("i", [1, 2]), Cents(3)], {"a\udc80": ["b\udc80"]}]
    results.append({"rows": iter([1])})

    def get(n: int):
        return results[n]

    bench = Bench([call("get", n=n) for n in range(4)], "Done.")
    bench.ask(tools=[get])
    assert [each.text for each in bench.results()] == [
        '[{"name":"a"}]',
        "[[1,2],3]",
        '{"a\ufffd":["b\ufffd"]}',
        "The tool returned an iterator, where a list is needed.",
    ]


def test_the_limit_of_bytes_is_shown_as_a_length_of_base64():
    assert Shape(Annotated[bytes, Field(max_length=6)]).schema["maxLength"] == 8


def test_a_function_that_takes_no_keywords_gets_its_arguments_in_order():
    @functools.singledispatch
    def describe(it: int | str, times: int = 2):
        return "other"

    describe.register(int, lambda it, times: "number " * times)

    def add(a: int, b: int = 1):
        return a + b

    bare = functools.wraps(add)(lambda *args: add(*args))
    by_name = functools.wraps(add)(lambda *args, **kwargs: kwargs["a"])
    calls = [call("describe", it=1), call("describe", it="a"), call("add", a=2), call("own", a=2)]
    bench = Bench(calls, "Done.")
    bench.ask(tools=[describe, bare, tool(by_name, name="own")])
    assert [each.text for each in bench.results()] == ["number number ", "other", "3", "2"]


def test_a_plain_parameter_is_read_the_same_beside_one_of_pydantics():
    def alone(count: int, side: Side = Side.LEFT): ...

    def beside(count: int, side: Side = Side.LEFT, size: Even = 2): ...

    plain, mixed = tool(alone), tool(beside)
    assert plain.spec.parameters["properties"].items() < mixed.spec.parameters["properties"].items()
    for each in plain, mixed:
        assert each.check('{"count": "1", "side": null}') is None
        assert "Expected `int`, got `bool` - at `$.count`" in each.check('{"count": true}')
        assert each.check('{"count": 1, "other": 1}')


def test_an_argument_has_one_spelling_for_rules_to_match():
    def send(to: Annotated[str, Field(alias="recipient")]): ...

    made = tool(send)
    assert list(made.spec.parameters["properties"]) == ["to"]
    assert made.check('{"recipient": "a"}') and not made.check('{"to": "a"}')


def test_plain_hints_and_the_built_in_tools_need_no_pydantic():
    code = """
import dataclasses, sys
from effectagent import tool
from effectagent.tool_names import BUILTIN, builtin

@dataclasses.dataclass
class Item:
    names: list[str]

def pack(item: Item | None, sizes: dict[str, float]): ...

tool(pack), [builtin(name) for name in BUILTIN]
assert "pydantic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_generator_that_yields_parts_is_told_from_a_program():
    closed = []

    def parts():
        try:
            yield from sleep(0)
            yield "a"
        finally:
            closed.append(True)

    def wrapped():
        return parts()

    bench = Bench([call("parts"), call("wrapped")], "Done.")
    bench.ask(tools=[parts, wrapped])
    assert closed == [True, True]
    assert all("return the whole result" in each.text and each.is_error for each in bench.results())


def test_a_null_for_not_given_leaves_other_nulls_as_they_are():
    def page(after: str | None, size: int = 5) -> str:
        return f"{after} {size}"

    bench = Bench(call("page", after=None, size=None), "Done.")
    bench.ask(tools=[page]).unwrap()
    assert [each.text for each in bench.results()] == ["None 5"]
