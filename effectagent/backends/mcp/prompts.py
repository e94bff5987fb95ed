"""A server's prompts, as slash commands."""

import shlex
from collections.abc import Sequence
from functools import partial

from mcp import Client, types

from effectagent.backends.local.commands import Command
from effectagent.backends.mcp.connection import every
from effectagent.backends.mcp.servers import tool_name
from effectagent.backends.mcp.tools import Connect, to_part
from effectagent.domain import RunError, ToolError
from effectagent.kernel import effect


async def commands_of(server: str, connect: Connect) -> dict[str, Command]:
    """They are listed each time, so they are never out of date. Raises `ToolError`."""

    async def listed(client: Client) -> list[types.Prompt]:
        has_prompts = client.server_capabilities.prompts is not None
        return await every(client.list_prompts, "prompts") if has_prompts else []

    connection = connect()
    prompts = await connection.request(listed, connection.seconds)
    return {each.name: each for each in map(partial(_command, server, connect), prompts)}


def _command(server: str, connect: Connect, prompt: types.Prompt) -> Command:
    name, declared = tool_name(server, prompt.name).replace("*", "_"), prompt.arguments or ()
    hint = " ".join(each.name if each.required else f"[{each.name}]" for each in declared)

    @effect
    async def expand(text: str) -> str:
        try:
            get = partial(Client.get_prompt, name=prompt.name, arguments=_arguments(declared, text))
            connection = connect()
            messages = (await connection.request(get, connection.timeout)).messages
        except ValueError as error:
            raise RunError(f"{error}. Write: /{name} {hint}".rstrip()) from None
        except ToolError as error:
            raise RunError(f"/{name}: {error.message}") from None
        is_dialogue = any(message.role != "user" for message in messages)
        texts = []
        for message in messages:
            part = to_part(message.content)
            said = part if isinstance(part, str) else "[An image was left out: a command is text.]"
            texts.append(f"{message.role}: {said}" if is_dialogue else said)
        if not declared:  # As with a command in a file, the user's words follow it.
            texts.append(text)
        if expanded := "\n\n".join(texts).strip():
            return expanded
        raise RunError(f"/{name} gave an empty prompt")

    description = (prompt.description or prompt.title or "").strip()[:200]
    return Command(name, description, expand, hint, server)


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
