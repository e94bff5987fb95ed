"""A support service for many shops, where a person approves each refund. See docs/serving.md."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse
from returns.primitives.exceptions import UnwrapFailedError

from effectagent import Agent, Approve, Refuse, Runtime, ask, defaults, domain, open_runtime
from effectagent.domain import ToolError
from effectagent.presets import encode_event
from effectagent.services import ToolContext

SHOPS: dict[str, str] = json.loads(os.environ.get("SUPPORT_KEYS", "{}"))  # Each API key's shop.
STATUS = {domain.SessionNotFound: 404, domain.SessionBusy: 409, domain.QuestionClosed: 409}


@dataclass(frozen=True)
class Shop:
    """What a run depends on. It is never stored, so it may hold clients and secrets."""

    name: str
    ledger: Path  # It stands for the shop's payment provider.


def refund(context: ToolContext[Shop], order: str, amount: float) -> str:
    """Pay a customer back for an order."""
    if amount <= 0:
        raise ToolError("The amount must be above zero.")
    with context.deps.ledger.open("a") as ledger:
        print(json.dumps({"order": order, "amount": amount}), file=ledger)
    return f"Refunded {amount:.2f} for order {order}."


def prompt(context: ToolContext[Shop]) -> str:
    return f"You help the customers of {context.deps.name}. Be brief and kind."


model = os.environ.get("SUPPORT_MODEL", "anthropic/claude-sonnet-4-5")
agent = Agent(model, deps=Shop, prompt=prompt, tools=[refund], permissions=[ask("refund")])


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Runtime]]:
    async with open_runtime(defaults(db=os.environ.get("SUPPORT_DB", "support.db"))) as runtime:
        yield {"runtime": runtime}


async def signed_in(x_api_key: Annotated[str, Header()] = "") -> Shop:
    if (name := SHOPS.get(x_api_key)) is None:
        raise HTTPException(401)
    return Shop(name, Path(f"{name}.refunds"))


async def shared(request: Request) -> Runtime:
    runtime: Runtime = request.state.runtime
    return runtime


Caller = Annotated[Shop, Depends(signed_in)]
Running = Annotated[Runtime, Depends(shared)]
app = FastAPI(lifespan=lifespan)


@app.exception_handler(domain.RunError)
@app.exception_handler(UnwrapFailedError)
async def failed(request: Request, raised: Exception) -> JSONResponse:
    error = raised.__cause__ if isinstance(raised, UnwrapFailedError) else raised
    if type(error) is domain.StoreError:  # Its words are for the operator.
        raise raised
    status = next((code for kind, code in STATUS.items() if isinstance(error, kind)), 422)
    return JSONResponse({"detail": str(error)}, status)


@app.post("/chats/{chat}", status_code=202)
async def say(chat: str, text: Annotated[str, Body(embed=True)], shop: Caller, rt: Running) -> str:
    """Store a message, and give the cursor from which to follow its answer."""
    asking = agent.ask(text, session=chat, owner=shop.name, deps=shop, aside=True)
    return (await rt.start(asking)).unwrap().cursor


@app.get("/chats/{chat}")
async def show(chat: str, shop: Caller, rt: Running) -> dict[str, object]:
    history = (await rt.run(agent.history(chat, owner=shop.name))).unwrap()
    questions = (await rt.run(agent.questions(chat, owner=shop.name))).unwrap()
    return {
        "messages": [{"role": each.role, "text": each.text} for each in history],
        "questions": [{"id": each.id, "arguments": each.arguments} for each in questions],
    }


@app.get("/chats/{chat}/events")
async def follow(chat: str, request: Request, shop: Caller, rt: Running) -> StreamingResponse:
    """Server-sent events. A client that reconnects sends the last id that it has had."""
    cursor = request.headers.get("last-event-id")
    # Fail on a bad chat or cursor now, while a status can still be sent.
    await anext(rt.events(chat, after=cursor, owner=shop.name, follow=False), None)
    events = rt.events(chat, after=cursor, owner=shop.name)
    lines = (f"id: {event.cursor}\ndata: {encode_event(event)}\n\n" async for event in events)
    return StreamingResponse(lines, media_type="text/event-stream")


@dataclass
class Verdict:
    question: str
    approve: bool
    arguments: dict[str, object] | None = None  # To approve with changes.
    reason: str = ""


@app.post("/chats/{chat}/resume", status_code=202)
async def resume(chat: str, verdicts: list[Verdict], shop: Caller, rt: Running) -> str:
    """Store the verdicts, and go on. With none, it takes up a run that a crash has cut off."""
    for verdict in verdicts:
        ruling = Approve(verdict.arguments) if verdict.approve else Refuse(verdict.reason)
        (await rt.run(agent.decide(verdict.question, ruling, owner=shop.name))).unwrap()
    return (await rt.start(agent.resume(chat, owner=shop.name, deps=shop))).unwrap().cursor
