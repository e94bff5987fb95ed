"""`effectagent prompt`: what the model is told before the first message."""

from __future__ import annotations

from effectagent import run_sync
from effectagent.coding.cli.display import Display
from effectagent.coding.cli.output import plain, print_json, value_of
from effectagent.coding.cli.setup import Json, Options, build, with_options, workspace
from effectagent.domain import Profile, SessionInfo, StoreError, View
from effectagent.features.tool_search.shortlist import shortlist
from effectagent.kernel import Do, effect, service
from effectagent.layers import on_event
from effectagent.rules import estimate, schema_text
from effectagent.services import SystemPrompt, Tools


@with_options
def prompt(options: Options, as_json: Json = False) -> None:
    """Print the system prompt, with the tokens of each part. No model is called."""
    setup = build(options, needs_model=False)
    info = SessionInfo("", "", workspace=str(workspace(options.dir)))

    @effect
    def parts(profile: Profile) -> Do[dict[str, str], StoreError]:
        view = View(info, profile=profile)
        window = profile.context_window or view.window
        tools = shortlist((yield from service(Tools).offer(profile)), (), window, None)
        found = yield from service(SystemPrompt).build(view, tools, window)
        return found | {"tools": schema_text(tools)}

    interpreter = setup.interpreter.add(setup.agent.layer, on_event(Display()))
    result = value_of(run_sync(setup.agent.profile.bind(parts), interpreter))
    found = [(name, text, estimate(text)) for name, text in result.items()]
    if as_json:
        print_json([{"part": name, "text": text, "tokens": n} for name, text, n in found])
        return
    for name, text, tokens in found:
        print(f"--- {name}: about {tokens:,} tokens\n{plain(text)}\n")
    print(f"--- in all: about {sum(tokens for *_, tokens in found):,} tokens")
