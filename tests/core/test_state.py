"""`State`: typed values in the log."""

import asyncio
import dataclasses
import datetime
import itertools
import json
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import anyio
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from effectagent import (
    Agent,
    State,
    Supply,
    ToolContext,
    around,
    ask_for,
    charge,
    defaults,
    open_runtime,
    run_pure,
    run_sync,
    step,
    tool,
    workflow,
)
from effectagent.domain import BudgetExceeded, StateChanged, Usage
from effectagent.kernel import attempt, gather, service, sleep
from effectagent.layers import budget, on_event, store
from effectagent.presets import encode_entry
from effectagent.services import Model, Sessions, Store
from effectagent.testing import FunctionModel, ScriptedModel, call, crash_everywhere, doubles

basket = State("basket", list[str], default=[], note=lambda items: f"Basket: {items}")
sessions = service(Sessions)


@tool(repeatable=True)
async def add(context: ToolContext, item: str) -> str:
    await basket.update(context.view.info.id, lambda items: [*items, item])
    return "Added."


@tool(repeatable=True)
def add_pair(context: ToolContext, item: str) -> str:
    for _ in range(2):
        basket.update(context.view.info.id, lambda items: [*items, item])
    return "Added."


AGENT = Agent(tools=[add, add_pair])


def session(*script, layers=()):
    world = doubles(ScriptedModel(*script)).add(*layers)
    run_pure(sessions.create("s"), world).unwrap()
    return lambda work, **options: run_pure(work, world, **options).unwrap()


@pytest.mark.parametrize("seed", range(10))
def test_concurrent_updates_lose_nothing(seed):
    heard = []
    do = session([call("add", item=c) for c in "abcdef"], "Done.", layers=[on_event(heard.append)])
    outside = [basket.update("s", lambda items, c=c: [*items, c]) for c in "xyz"]
    do(gather([AGENT.ask("Shop.", session="s"), *outside]), seed=seed)
    assert sorted(do(basket.get("s"))) == list("abcdefxyz")
    assert sum(isinstance(event, StateChanged) for event in heard) == 9


def test_an_update_is_stored_though_a_run_beside_it_ends_meanwhile():
    @around(Store.append)
    def ending(inner, *args):
        yield from sessions.release("s")
        return (yield from inner.append(*args))

    do = session(layers=[ending])
    do(sessions.claim("s").bind(lambda _: basket.update("s", lambda items: ["x"])))
    assert do(basket.get("s")) == ["x"]


def test_two_processes_lose_nothing(tmp_path):
    count, world = (
        State("count", int, default=0),
        doubles(ScriptedModel()).add(store(tmp_path / "s.db")),
    )

    async def main():
        async with open_runtime(world) as one, open_runtime(world) as two:
            await one.run(sessions.create("s"))
            async with anyio.create_task_group() as group:
                for runtime in [one, two] * 20:
                    group.start_soon(runtime.run, count.update("s", lambda n: n + 1))
            return (await two.run(count.get("s"))).unwrap()

    assert anyio.run(main) == 40


def test_a_call_that_runs_again_after_a_crash_applies_nothing_twice():
    def reply(request):
        if len(request.messages) == 1:
            return [call("add", item="a"), call("add_pair", item="b")]
        assert sorted((yield from basket.get(request.source.session))) == ["a", "b", "b"]
        return "Done."

    assert len(crash_everywhere(AGENT, "Shop.", lambda: doubles(FunctionModel(reply)))) > 50


@pytest.mark.parametrize("kind", ["tool", "step"])
def test_a_call_that_runs_again_reads_what_it_first_read_and_so_loses_no_update(kind):
    total = State("total", int, default=0)

    async def stock(context: ToolContext) -> int:
        session, held = context.view.info.id, basket.of(context.view)
        for item in ("a", "b"):
            if item not in held:
                await basket.update(session, lambda items, item=item: [*items, item])
        await total.update(session, lambda count: count + 1)
        return len(held)

    async def look(context: ToolContext) -> tuple[list[str], int]:
        assert not context.view.saw
        return basket.of(context.view), total.of(context.view)

    seen = []

    def reply(request):
        results = [each.text for each in request.messages[2::2]]
        seen.append(results)
        return [call("stock"), call("stock"), call("look"), "Done."][len(results)]

    stocking, looking = (step(repeatable=True)(each) for each in (stock, look))

    @workflow
    async def shop() -> str:
        seen.append([json.dumps(await each(), separators=(",", ":")) for each in steps])
        return "Done."

    steps, agent = (
        (stocking, stocking, looking),
        Agent(tools=[tool(f, repeatable=True) for f in (stock, look)]),
    )
    work = agent.ask("Shop.", session="s") if kind == "tool" else shop.start("s")
    assert len(crash_everywhere(work, lambda: doubles(FunctionModel(reply)))) > 50
    assert {tuple(each) for each in seen if len(each) == 3} == {("0", "2", '[["a","b"],2]')}


def test_a_call_reads_what_an_earlier_call_of_its_reply_has_stored():
    @tool(concurrent=False)
    async def once(context: ToolContext, item: str, why: str) -> None:
        if item not in basket.of(context.view):
            await basket.update("s", lambda items: [*items, item])

    do = session([call("once", item="a", why=why) for why in "12"], "Done.")
    do(Agent(tools=[once]).ask("Go.", session="s"))
    assert do(basket.get("s")) == ["a"]


@pytest.mark.parametrize("way", ["of", "get", "of, in a step of the tool"])
def test_calls_side_by_side_lose_no_update_that_follows_one_made_on_a_condition(way):
    opened = State("opened", bool, default=False)

    async def shop(context: ToolContext, item: str, wait: int) -> None:
        await sleep(wait)
        if not (await opened.get("s") if way == "get" else opened.of(context.view)):
            await opened.update("s", lambda _: True)
        if way == "get" or item not in basket.of(context.view):
            await basket.update("s", lambda items: [*items, item])
        await basket.update("s", lambda items: [*items, item.upper()])

    async def outer(item: str, wait: int) -> None:
        await step(shop)(item, wait)

    def reply(request):
        if len(request.messages) == 1:
            return [call("shop", item=item, wait=wait) for wait, item in enumerate("ab")]
        assert sorted((yield from basket.get("s"))) == ["A", "B", "a", "b"]
        return "Done."

    agent = Agent(tools=[tool(outer if "step" in way else shop, name="shop", repeatable=True)])
    runs = crash_everywhere(agent.ask("Go.", session="s"), lambda: doubles(FunctionModel(reply)))
    assert {each.unwrap().text for each in runs} == {"Done."}


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_step_that_failed_loses_no_update_when_it_is_resumed(repeatable):
    outages, do = {"b"}, session()

    @step(repeatable=repeatable)
    async def load(context: ToolContext) -> None:
        for item in (each for each in "abc" if each not in basket.of(context.view)):
            if item in outages:
                raise ConnectionError(outages.pop())
            await basket.update("w", lambda items, item=item: [*items, item])

    @workflow
    async def job() -> None:
        await load()

    assert "ConnectionError" in str(do(attempt(job.start("w"))).failure())
    do(job.resume("w"))
    assert do(basket.get("w")) == ["a", "b", "c"]


@pytest.mark.parametrize("retries", [0, 1])
def test_a_second_try_sets_what_the_first_did_not_and_adds_nothing_twice(retries):
    status, done = State("status", str, default=""), State("done", dict[str, int], default={})
    inbox, outages, do = ["a", "b", "c"], {"b"}, session()

    @step(retries=retries)
    async def drain(context: ToolContext) -> None:
        await basket.update("w", lambda items: [*items, "began"])
        await status.update("w", lambda _: "failing" if outages else "well")
        while inbox:
            if inbox[0] in outages:
                raise ConnectionError(outages.pop())
            await done.put("w", name := inbox.pop(0), 1)
            await basket.update("w", lambda items, name=name: [*items, name])

    @workflow
    async def job() -> None:
        await drain()

    do(attempt(job.start("w")))
    do(job.resume("w"))
    values = [do(each.get("w")) for each in (basket, status, done)]
    assert values == [["began", "a", "b", "c"], "well", {"a": 1, "b": 1, "c": 1}]


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_retry_removes_what_the_first_try_did_not_and_counts_nothing_twice(repeatable):
    total, inbox, outages, do = State("total", int, default=0), ["a", "b"], {"b"}, session()

    @step(retries=1, repeatable=repeatable)
    async def drain() -> None:
        await total.update("w", lambda count: count + 1)
        await basket.update("w", lambda _: ["a", "b", "c"])
        while inbox:
            if inbox[0] in outages:
                raise ConnectionError(outages.pop())
            name = inbox.pop(0)
            await basket.update("w", lambda items, name=name: [x for x in items if x != name])

    @workflow
    async def job() -> None:
        await drain()

    do(job.start("w"))
    assert (do(total.get("w")), do(basket.get("w"))) == (1, ["c"])


@pytest.mark.parametrize("kind", ["tool", "step", "step that asks"])
def test_after_a_crash_an_update_is_skipped_even_if_its_value_is_new(kind):
    total, numbers = State("total", int, default=0), itertools.count()

    async def count(context: ToolContext) -> None:
        before, number = await total.get("s"), next(numbers)
        await total.update("s", lambda _: before + 1)
        await basket.update("s", lambda items: [*items, str(number)])

    @step
    async def look() -> tuple[int, int]:
        return await total.get("s"), len(await basket.get("s"))

    @workflow
    async def job() -> None:
        await step(count, repeatable=kind == "step")()

    agent = Agent(tools=[tool(count, repeatable=True)])
    model = FunctionModel(lambda request: "Done." if request.messages[1:] else call("count"))
    work = (agent.ask("Go.", session="s") if kind == "tool" else job.start("s")).bind(
        lambda _: look()
    )
    runs = crash_everywhere(work, lambda: doubles(model), decide=lambda _: "once")
    assert {each.unwrap() for each in runs} == {(1, 1)}


def test_a_call_that_changes_only_another_session_reads_its_own_as_it_first_did():
    opened = State("opened", bool, default=False)

    async def order(context: ToolContext) -> None:
        if not opened.of(context.view):
            await basket.update("s", lambda items: [*items, "postage"])
        await sleep(2)
        await basket.update("s", lambda items: [*items, "rye"])

    async def unlock(context: ToolContext) -> None:
        await sleep(1)
        await opened.update(context.view.info.id, lambda _: True)

    def reply(request):
        if len(request.messages) > 1:
            assert (yield from basket.get("s")) == ["postage", "rye"]
            return "Done."
        depth = request.source.depth
        return [call("order"), call("unlock")] if depth else call("task", prompt="Buy.")

    agent = Agent(tools=[*(tool(each, repeatable=True) for each in (order, unlock)), "task"])
    runs = crash_everywhere(agent.ask("Go.", session="s"), lambda: doubles(FunctionModel(reply)))
    assert {each.unwrap().text for each in runs} == {"Done."}


def test_a_session_with_the_id_of_a_deleted_one_makes_its_own_updates_elsewhere():
    async def order(item: str) -> None:
        await basket.update("s", lambda items: [*items, item])

    script = ScriptedModel(call("order", item="a"), "Done.", call("order", item="b"), "Done.")
    agent, world = Agent(tools=[order]), defaults().provide(Model, script)
    run_sync(sessions.create("s"), world).unwrap()
    for work in (agent.ask("Go.", session="chat"), agent.delete("chat")) * 2:
        run_sync(work, world).unwrap()
    assert run_sync(basket.get("s"), world).unwrap() == ["a", "b"]


def test_only_a_forced_redo_drops_a_change_that_came_after_the_rewind():
    do = session("Hello.")
    do(AGENT.ask("Hi.", session="s"))
    do(AGENT.rewind("s"))
    do(basket.update("s", lambda _: ["a"]))
    assert "changed since" in str(do(attempt(AGENT.redo("s"))).failure())
    assert do(basket.get("s")) == ["a"]
    do(AGENT.redo("s", force=True))
    assert do(basket.get("s")) == []


def test_patches_that_wait_give_each_view_its_own_value():
    names, do = State("names", dict[str, int], default={}), session()
    do(sessions.create("s"))
    views = []
    for numbers in range(2), range(2, 1501), range(1501, 3000):  # Deeper than Python's stack.
        do(gather([names.put("s", f"k{number % 2000}", number) for number in numbers], 1))
        views.append(do(sessions.view("s")))
    assert pickle.loads(pickle.dumps(views[2].state))["names"]["k0"] == 2000
    assert [len(names.of(view)) for view in views[::-1]] == [2000, 1501, 2]
    assert views[0].state == {"names": {"k0": 0, "k1": 1}}


def test_it_survives_a_summary_and_a_fork_and_a_rewind_takes_it_back():
    do = session(call("add", item="a"), "One.", call("add", item="b"), "Two.")
    do(AGENT.ask("First.", session="s"))
    do(AGENT.ask("Second.", session="s"))
    assert "Basket: ['a', 'b']" in do(AGENT.compact("s")).history[0].message.text
    copy = do(AGENT.fork("s"))
    do(AGENT.rewind("s"))
    do(basket.update("s", lambda items: [*items, "c"]))
    assert (do(basket.get("s")), do(basket.get(copy))) == (["a", "c"], ["a", "b"])


def test_a_process_that_never_imported_it_folds_the_same_view(tmp_path):
    do = session(call("add", item="a"), "Done.", layers=[store(db := tmp_path / "s.db")])
    do(AGENT.ask("Shop.", session="s"))
    code = f"""
from effectagent import defaults, run_sync
from effectagent.kernel import service
from effectagent.services import Sessions
view = run_sync(service(Sessions).view("s"), defaults(db={str(db)!r})).unwrap()
print(view.state, view.pins)"""
    view = do(sessions.view("s"))
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == f"{view.state} {view.pins}\n" and view.state == {"basket": ["a"]}


@pytest.mark.parametrize("how", ["update", "put"])
def test_changing_one_key_of_a_large_map_stores_that_key_alone(how):
    prices, do = State("prices", dict[str, int], default={}), session()
    do(prices.update("s", lambda _: {f"item/{n}": n for n in range(5000)}))
    if how == "update":
        do(prices.update("s", lambda all: all | {"item/7": -1}))
    else:
        do(prices.put("s", "item/7", -1))
    assert len(encode_entry(do(service(Store).read("s"))[-1].entry)) < 200
    assert do(prices.get("s")) == {f"item/{n}": -1 if n == 7 else n for n in range(5000)}


keys = st.sampled_from(["a", "b", "-", "", "~/", "0"])
data = st.recursive(
    st.none() | st.booleans() | st.integers(0, 1) | keys,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(data, min_size=2, max_size=4))
def test_any_value_comes_back_and_an_older_view_keeps_its_own(values):
    state, do, views = State("any", object, default=None), session(), []
    for value in values:
        do(state.update("s", lambda _, value=value: value))
        views.append(do(sessions.view("s")))
    got = [state.of(view) for view in views]
    assert json.dumps(got) == json.dumps(values)


def test_a_dict_keeps_the_order_that_an_update_gives_it():
    scores, do = State("scores", dict[str, int], default={"c": 3, "a": 1, "b": 2}), session()
    do(scores.update("s", lambda old: dict(sorted(old.items()))))
    assert list(do(scores.get("s"))) == ["a", "b", "c"]


def test_an_update_from_a_thread_that_a_tool_started_is_stored():
    async def shop(context: ToolContext) -> None:
        await asyncio.to_thread(basket.update, "s", lambda items: [*items, "rye"])

    world = doubles(ScriptedModel(call("shop"), "Done."))
    run_sync(Agent(tools=[shop]).ask("Go.", session="s"), world).unwrap()
    assert run_sync(basket.get("s"), world).unwrap() == ["rye"]


class Order(pydantic.BaseModel):
    due: datetime.date


@dataclasses.dataclass
class Book:
    orders: dict[int, Order]


def test_values_come_back_typed_and_as_copies_and_a_wrong_one_is_refused():
    book, do = State("book", Book, default=Book({})), session()
    full = Book({7: Order(due=datetime.date(2026, 1, 2))})
    do(book.update("s", lambda _: full))
    do(book.get("s")).orders.clear()
    with pytest.raises(TypeError, match="does not fit the state 'book'"):
        do(book.update("s", lambda _: "a text"))
    rushed = pydantic.create_model("Rushed", __base__=Order, fee=(int, 5))(due=datetime.date.min)
    with pytest.raises(TypeError, match="would lose its fee"):
        do(book.update("s", lambda _: Book({7: rushed})))
    assert do(book.get("s")) == full


@dataclasses.dataclass
class Paid:
    amount: int


@dataclasses.dataclass
class Refunded:
    amount: int


def test_a_union_of_classes_comes_back_as_the_class_that_went_in():
    last, do = State("last", dict[str, Paid | Refunded], default={"a": Paid(0)}), session()
    do(last.update("s", lambda old: old | {"a": Refunded(0)}))
    do(last.put("s", "b", Paid(5)))
    assert do(last.get("s")) == {"a": Refunded(0), "b": Paid(5)}


def test_a_number_that_is_given_as_text_is_stored_as_the_type_says():
    count, do = State("count", int, default=0), session()
    do(count.update("s", lambda _: "5"))
    assert do(sessions.view("s")).state == {"count": 5}


def test_an_update_that_is_never_awaited_warns_at_its_line():
    async def forgetful(context: ToolContext) -> None:
        basket.update("s", lambda items: [*items, "rye"])

    do = session([call("forgetful"), call("add", item="a"), call("add_pair", item="b")], "Done.")
    with pytest.warns(RuntimeWarning, match="state 'basket' was never awaited") as heard:
        do(Agent(tools=[forgetful, add, add_pair]).ask("Go.", session="s"))
    assert [each.filename for each in heard] == [__file__]


class Login(pydantic.BaseModel):
    user: str = pydantic.Field("", alias="User")
    scopes: pydantic.Json[list[str]] | None = None
    token: pydantic.SecretStr | None = pydantic.Field(None, repr=False)
    keys: list[pydantic.SecretBytes] = []


@pytest.mark.parametrize("secret", [Login(token="a"), Login(keys=[b"a"]), pydantic.SecretStr("a")])
def test_a_secret_is_refused_since_only_its_mask_would_come_back(secret):
    kind, do = dict[str, type(secret)], session()
    logins = State("logins", kind, default={})
    for store_it in (
        lambda: do(logins.update("s", lambda _: {"ann": secret})),
        lambda: do(logins.put("s", "ann", secret)),
        lambda: State("logins", kind, default={"ann": secret}),
    ):
        with pytest.raises(TypeError, match="cannot keep the secret in"):
            store_it()
    assert do(logins.get("s")) == {}


def test_a_model_with_an_alias_or_with_stars_in_its_text_comes_back_whole():
    login, do = State("login", Login, default=Login()), session()
    full = Login(User="*" * 10, scopes='["read"]')
    do(login.update("s", lambda _: full))
    assert do(login.get("s")) == full


@pytest.mark.parametrize("alias", ["alias", "validation_alias", "serialization_alias"])
def test_a_field_with_any_alias_comes_back_from_a_state_a_step_and_a_person(alias):
    kind = pydantic.create_model("Box", size=(int, pydantic.Field(0, **{alias: "Size"})))
    box, boxes, do = kind.model_construct(size=5), State("boxes", list[kind], default=[]), session()
    do(boxes.update("s", lambda _: [box]))
    assert do(boxes.get("s")) == [box]

    @step
    def pack() -> kind:
        return box

    @workflow
    async def ship() -> int:
        return (await pack()).size + (await ask_for("Which box?", kind)).size

    (question,) = do(attempt(ship.start("w"))).failure().questions
    do(ship.decide(question, Supply(box)))
    assert do(ship.resume("w")) == 10


class Row(pydantic.BaseModel):
    id: int = pydantic.Field(alias="_id")
    theirs: int = pydantic.Field(alias="id")


def test_an_alias_that_names_another_field_is_never_read_as_that_field():
    row, do = Row(_id=1, id=2), session()
    rows = State("rows", list[pydantic.RootModel[Row]], default=[])
    with pytest.raises(TypeError, match="the alias of theirs is 'id'"):
        do(rows.update("s", lambda _: [pydantic.RootModel[Row](row)]))

    @workflow
    async def choose() -> int:
        return (await ask_for("Which row?", Row)).theirs

    (question,) = do(attempt(choose.start("w"))).failure().questions
    do(choose.decide(question, Supply(row)))
    assert do(choose.resume("w")) == 2


def test_a_tuple_as_a_key_is_refused():
    with pytest.raises(TypeError, match="no tuples as keys"):
        State("grid", dict[tuple[int, int], str], default={(1, 2): "a"})


def test_the_example_feature_holds_through_a_crash_anywhere():
    example = runpy.run_path(Path(__file__).parents[2] / "docs/examples/unlocking.py")

    def reply(request):
        step, offered = len(request.messages) // 2, {each.name for each in request.tools}
        assert ("pay" in offered) == (step > 0)
        return [call("check", customer="A"), call("pay", customer="A"), "Done."][step]

    def world():
        return doubles(FunctionModel(reply)).add(example["unlocking"])

    assert len(crash_everywhere(example["agent"], "Pay A.", world)) > 50


def test_a_layer_knows_the_owner_and_charges_a_call_on_the_side():
    owners = []

    @around(Model.complete)
    def judging(inner, request):
        owners.append(request.source.owner)
        reply = yield from inner.complete(request)
        yield from charge(request.source.session, Usage(input=1_000_000))
        return reply

    world = doubles(ScriptedModel("One.", "Two.")).add(judging, budget(tokens=500_000))
    asking = AGENT.ask("Go.", session="s", owner="ann")
    assert run_sync(asking, world).unwrap().usage.input >= 1_000_000 and owners == ["ann"]
    assert isinstance(run_sync(asking, world).failure(), BudgetExceeded)
