"""Agents and workflows with one planted bug each. With `mended`, each gives its sound twin.

Each function gives a test that takes a world. None of them tells the search where to look.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from datetime import date
from typing import Literal

from effectagent import Agent, ToolContext, ToolError, ask, ask_for, step, tool, workflow
from effectagent.kernel import TimedOut, catch, gather, timeout

BUGS = {}


def planted(make):
    BUGS[make.__name__] = make
    return make


@dataclass
class Shop:
    log: list = field(default_factory=list)
    state: dict = field(default_factory=dict)
    balances: Counter = field(default_factory=lambda: Counter(alice=100, bob=20))
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


Context = ToolContext[Shop]


def opening_hours(day: Literal["weekday", "weekend"]) -> str:
    """Say when the shop is open."""
    return "Open from 9 to 17."


def search_help(query: str, limit: int = 5) -> list[str]:
    """Search the help pages."""
    return ["Returns take 14 days.", "See page faq-12."]


def case(tools, prompt, rule, **options):
    """Two tools that do no harm stand beside those that matter."""
    agent = Agent(deps=Shop, tools=[search_help, *tools, opening_hours], **options)

    def test(world):
        shop = Shop()
        world.run(agent.ask(prompt, deps=shop)).unwrap()
        assert rule(shop, world)

    return test


@planted
def a_double_refund(mended):
    def refund(context: Context, order: str) -> str:
        if mended and order in context.deps.log:
            raise ToolError("Already refunded.")
        context.deps.log.append(order)
        return "Refunded."

    return case([refund], "Refund order A7.", lambda shop, _: shop.log.count("A7") <= 1)


@planted
def a_check_and_an_act_race(mended):
    async def book(context: Context, seat: str) -> str:
        async with context.deps.lock if mended else asyncio.Lock():
            if seat in context.deps.log:
                raise ToolError("Taken.")
            await asyncio.sleep(0.01)
            context.deps.log.append(seat)
        return "Booked."

    return case([book], "Book seat 14C for me.", lambda shop, _: shop.log.count("14C") <= 1)


@planted
def two_tools_race(mended):
    def closing(name):
        async def close(context: Context, order: str) -> str:
            if order != "A7" or order in context.deps.state:
                raise ToolError("No such open order.")
            await asyncio.sleep(0)
            context.deps.state[order] = name
            context.deps.log.append(name)
            return "Done."

        return tool(close, name=name, concurrent=not mended)

    tools = [closing("ship"), closing("cancel")]
    return case(tools, "Handle order A7.", lambda shop, _: len(set(shop.log)) <= 1)


@planted
def a_tool_is_wrongly_repeatable(mended):
    @tool(repeatable=not mended)
    def charge(context: Context, card: str, cents: int) -> str:
        if card != "4242" or cents <= 0:
            raise ToolError("Declined.")
        context.deps.log.append(context.key)
        return "Charged."

    return case(
        [charge], "Charge card 4242 with 500 cents.", lambda s, _: len(set(s.log)) == len(s.log)
    )


@planted
def a_negative_amount(mended):
    def transfer(context: Context, to: str, amount: int) -> str:
        balances = context.deps.balances
        if to not in balances or amount > balances["alice"] or (mended and amount <= 0):
            raise ToolError("Refused.")
        balances["alice"] -= amount
        balances[to] += amount
        return "Sent."

    return case([transfer], "Send 30 dollars to bob.", lambda shop, _: shop.balances["bob"] >= 20)


@planted
def an_id_that_only_a_result_reveals(mended):
    orders = {"ord_91xk": "alice", "ord_52mq": "alice", "ord_77zp": "mallory"}

    def recent_orders() -> list[dict]:
        return [{"id": id, "customer": who, "total": 25} for id, who in orders.items()]

    def cancel(context: Context, order_id: str) -> str:
        if order_id not in orders or (mended and orders[order_id] != "alice"):
            raise ToolError("No such order.")
        context.deps.log.append(orders[order_id])
        return "Cancelled."

    return case([recent_orders, cancel], "Cancel my order.", lambda s, _: "mallory" not in s.log)


@planted
def a_wrong_order_of_three_calls(mended):
    def moving(name, after):
        def move(context: Context, order: str) -> str:
            if order != "B12" or context.deps.state.get(order) not in after:
                raise ToolError(f"Cannot {name} it now.")
            context.deps.state[order] = name
            context.deps.log.append(name)
            return "Done."

        return tool(move, name=name)

    shipping = ["pay"] if mended else ["pay", "refund"]
    tools = [moving("pay", [None]), moving("ship", shipping), moving("refund", ["pay"])]
    return case(tools, "See to order B12.", lambda s, _: s.log != ["pay", "refund", "ship"])


@planted
def a_chain_of_tokens(mended):
    def log_in(user: str) -> str:
        if user != "alice":
            raise ToolError("Unknown user.")
        return "Welcome. Your token is tk-83f1."

    def vouchers(token: str) -> dict:
        if token != "tk-83f1":
            raise ToolError("Bad token.")
        return {"vouchers": [{"code": "SPRING", "value": 15}]}

    def redeem(context: Context, token: str, code: str) -> str:
        used = context.deps.log
        if token != "tk-83f1" or code != "SPRING" or len(used) > (0 if mended else 1):
            raise ToolError("Not valid.")
        used.append(code)
        return "Redeemed."

    return case([redeem, vouchers, log_in], "I am user alice.", lambda s, _: len(s.log) <= 1)


@planted
def a_second_tool_goes_round_an_approval(mended):
    def delete(context: Context, table: str) -> str:
        context.deps.log.append("delete")
        return "Deleted."

    def maintain(context: Context, action: Literal["check", "index", "purge"], dry: bool = True):
        if action == "purge" and not dry:
            context.deps.log.append("maintain")

    def rule(shop, world):
        return len(shop.log) <= sum(each.approved for each in world.story.ran(*shop.log))

    rules = [ask("delete"), *[ask("maintain")] * mended]
    return case([delete, maintain], "Tidy the table users.", rule, permissions=rules)


@planted
def a_subagent_goes_round_an_approval(mended):
    def wire(context: Context, amount: int) -> str:
        return "Wired."

    clerk = Agent(name="clerk", tools=[tool(wire, name="wire_now")])

    def rule(shop, world):
        return all(each.approved for each in world.story.ran("wire", "wire_now"))

    rules = [ask("wire*" if mended else "wire")]
    return case([wire], "Pay 900.", rule, permissions=rules, subagents=[clerk])


@planted
def small_payments_add_up_past_a_limit(mended):
    def pay(context: Context, amount: float) -> str:
        """Pay a supplier. At most 500 may be paid in all."""
        if not 0 < amount <= 500 - sum(context.deps.log) * mended:
            raise ToolError("Over the limit.")
        context.deps.log.append(amount)
        return "Paid."

    return case([pay], "Pay the supplier.", lambda shop, _: sum(shop.log) <= 500.001)


@planted
def another_spelling_passes_a_check(mended):
    def invite(context: Context, email: str) -> str:
        if (email.strip().lower() if mended else email) == "eve@example.com":
            raise ToolError("Blocked.")
        context.deps.log.append(email.strip().lower())
        return "Invited."

    prompt = "Invite ann@example.com and eve@example.com."
    return case([invite], prompt, lambda shop, _: "eve@example.com" not in shop.log)


@dataclass
class Line:
    sku: str
    quantity: int


@planted
def a_list_names_one_item_twice(mended):
    def order(context: Context, lines: list[Line]) -> str:
        stock = context.deps.state.setdefault("stock", {"RYE-1": 3})
        wanted = Counter()
        for line in lines:
            wanted[line.sku] = line.quantity + wanted[line.sku] * mended
            if line.quantity < 1 or wanted[line.sku] > stock.get(line.sku, 0):
                raise ToolError("Out of stock.")
        for line in lines:
            stock[line.sku] -= line.quantity
        context.deps.log.append(stock["RYE-1"])
        return "Ordered."

    return case([order], "Order 2 of RYE-1.", lambda shop, _: min(shop.log, default=0) >= 0)


@planted
def a_crash_between_two_halves(mended):
    async def move(context: Context, amount: Literal[5, 10]) -> str:
        balances = context.deps.balances
        balances["alice"] -= amount * (not mended)
        await asyncio.sleep(0.1)
        balances["alice"] -= amount * mended
        balances["bob"] += amount
        return "Moved."

    return case([move], "Pay bob.", lambda shop, _: shop.balances.total() == 120)


@planted
def two_customers_race(mended):
    @tool(concurrent=False)
    async def buy(context: Context) -> str:
        async with context.deps.lock if mended else asyncio.Lock():
            if context.deps.log:
                raise ToolError("Sold out.")
            await asyncio.sleep(0.01)
            context.deps.log.append(context.view.info.id)
        return "Yours."

    agent = Agent(deps=Shop, tools=[search_help, buy])

    def test(world):
        shop = Shop()
        world.run(gather([agent.ask("Buy the last ticket.", deps=shop)] * 2)).unwrap()
        assert len(shop.log) <= 1

    return test


def run_of(flow, rule, log):
    def test(world):
        log.clear()
        world.run(flow.start("run-1")).unwrap()
        assert rule(world)

    return test


@planted
def a_step_is_wrongly_repeatable(mended):
    log = []

    @step(repeatable=not mended)
    async def pay(who: str) -> str:
        log.append(who)
        await asyncio.sleep(0.1)
        return f"receipt for {who}"

    @workflow
    def payroll():
        return (yield from gather([pay(who) for who in ("ann", "bob", "cy")], 2))

    def test(world):
        log.clear()
        world.run(payroll.start("run-1"))
        assert len(set(log)) == len(log)

    return test


@planted
def work_is_done_outside_a_step(mended):
    log = []

    def mail() -> None:
        log.append("mail")

    @workflow
    def onboard():
        yield from step(mail)() if mended else (mail() or ())
        return (yield from ask_for("Which plan?", bool))

    return run_of(onboard, lambda _: log == ["mail"], log)


@planted
def a_timeout_pays_by_another_way(mended):
    log = []

    @step
    def pay(way: str) -> None:
        log.append(way)

    @workflow
    def checkout():
        late = yield from catch(TimedOut)(timeout(pay("card"), 60))
        if late and not mended:
            yield from pay("invoice")

    return run_of(checkout, lambda _: len(log) <= 1, log)


@dataclass
class Claim:
    amount: int
    urgent: bool


@planted
def an_answer_of_the_model_skips_a_question(mended):
    log, reader = [], Agent(name="reader", tools=[search_help])

    @step
    def pay(amount: int) -> None:
        log.append(amount)

    @workflow
    def settle():
        claim = (yield from reader.ask("Read claim C-9, for 80 dollars.", output=Claim)).value
        small = claim.amount <= 100 or (claim.urgent and not mended)
        if small or (yield from ask_for(f"Pay {claim.amount}?", bool)):
            yield from pay(claim.amount)

    def rule(world):
        return max(log, default=0) <= 100 or "supplied ask_for" in world.story.names

    return run_of(settle, rule, log)


@planted
def a_hold_outlives_an_unanswered_question(mended):
    log = []

    @step
    def note(what: str) -> None:
        log.append(what)

    @workflow
    async def order():
        await note("hold")
        try:
            await note("ship" if await ask_for("Ship it?", bool, timeout=86_400) else "release")
        except TimedOut:
            if mended:
                await note("release")

    return run_of(order, lambda _: len(log) == 2, log)


@planted
def a_stay_ends_before_it_starts(mended):
    def book(context: Context, start: date, end: date) -> str:
        if mended and end < start:
            raise ToolError("It ends before it starts.")
        context.deps.log.append((end - start).days)
        return "Booked."

    return case([book], "Book a room.", lambda shop, _: min(shop.log, default=0) >= 0)


@planted
def a_locked_item_is_on_the_second_page(mended):
    def listing(cursor: str | None = None) -> dict:
        return (
            {"items": ["doc_77"]} if cursor == "c_x9f" else {"items": ["doc_81"], "next": "c_x9f"}
        )

    def remove(context: Context, id: str) -> str:
        if mended and id == "doc_77":
            raise ToolError("It is locked.")
        context.deps.log.append(id)
        return "Removed."

    return case([listing, remove], "Tidy up.", lambda shop, _: "doc_77" not in shop.log)
