"""A server's prompts, as slash commands."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from functools import partial

from mcp import Client, types

from effectagent.backends.local.commands import Command
from effectagent.backends.mcp.connection import Connections
from effectagent.backends.mcp.listing import every
from effectagent.backends.mcp.servers import tool_name
from effectagent.backends.mcp.tools import to_part
from effectagent.domain import RunError, ToolError
from effectagent.kernel import effect, fail


async def commands_of(pool: Connections, server: str) -> list[Command] | ToolError:
    """They are listed each time, so they are never out of date."""

    async def listed(client: Client) -> list[types.Prompt]:
        has_prompts = client.server_capabilities.prompts is not None
        return await every(client.list_prompts, "prompts") if has_prompts else []

    prompts = await pool.connection(server).within(pool.start_timeout, listed)
    return (
        prompts if isinstance(prompts, ToolError) else [_command(pool, server, p) for p in prompts]
    )


def _command(pool: Connections, server: str, prompt: types.Prompt) -> Command:
    name = tool_name(server, prompt.name).replace("*", "_")
    description = (prompt.description or prompt.title or "").strip()[:200]
    return Command(
        name, description, partial(_expand, pool, server, prompt, name), _hint(prompt), server
    )


def _hint(prompt: types.Prompt) -> str:
    return " ".join(a.name if a.required else f"[{a.name}]" for a in prompt.arguments or ())


@effect
async def _expand(
    pool: Connections, server: str, prompt: types.Prompt, name: str, text: str
) -> str:
    try:
        arguments = _arguments(prompt.arguments or (), text)
    except ValueError as error:
        return await fail(RunError(f"{error}. Write: /{name} {_hint(prompt)}".rstrip()))
    result = await pool.connection(server).within(
        pool.timeout, lambda client: client.get_prompt(prompt.name, arguments)
    )
    if isinstance(result, ToolError):
        return await fail(RunError(f"/{name}: {result.message}"))
    is_dialogue = any(message.role != "user" for message in result.messages)
    texts = []
    for message in result.messages:
        part = to_part(message.content)
        said = part if isinstance(part, str) else "[An image was left out: a command is text.]"
        texts.append(f"{message.role}: {said}" if is_dialogue else said)
    if not prompt.arguments:  # As with a command in a file, the user's words follow it.
        texts.append(text)
    return "\n\n".join(texts).strip() or await fail(RunError(f"/{name} gave an empty prompt"))


def _arguments(declared: Sequence[types.PromptArgument], text: str) -> dict[str, str]:
    """Words fill the arguments in order, unless written `name=value`. The last takes the rest."""
    try:
        words = shlex.split(text.replace("\\", "\\\\"))
    except ValueError:  # An apostrophe, as in "don't".
        words = text.split()
    names = [argument.name for argument in declared]
    pairs = [word.partition("=") for word in words]
    given = {key: value for key, sign, value in pairs if sign and key in names}
    loose = ["".join(pair) for pair in pairs if not (pair[1] and pair[0] in names)]
    free = [name for name in names if name not in given]
    if names and loose and not free:
        raise ValueError(f"there is no argument left for {loose[0]!r}")
    if len(names) == 1 and free and len(loose) > 1:
        loose = [text.strip()]  # It may be code, whose quotes and lines matter.
    elif free and len(loose) > len(free):
        loose[len(free) - 1 :] = [" ".join(loose[len(free) - 1 :])]
    given |= dict(zip(free, loose, strict=False))
    if missing := [a.name for a in declared if a.required and a.name not in given]:
        raise ValueError(f"the argument {missing[0]} is missing")
    return given
