"""Whether a live request is the one that was recorded.

A recording of this version must match in full. Another version words its prompts differently and
compacts at other points, so only what the user's own program put in is compared.
"""

import difflib
import json
import re
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile

from attrs import Factory, define

from effectagent.domain import Message, ModelRequest, UserMessage, View

_VARYING = re.compile(r"^(Working folder|Date|Platform|Git repository): (.*)$", re.MULTILINE)
_TEMPORARY = re.compile(
    r"(?:/private)?(?:/var/folders/[^/\s]+/[^/\s]+/T|/tmp)/"
    r"(?:pytest-of-[^/\s]+/pytest-\d+/(?:popen-gw\d+/)?[\w.-]+|tmp[\w.-]{8,11}(?![\w.-]))"
)
# Recordings of the first release have it at the end of the user's message.
_SCHEMA = re.compile(r"\n\n[^\n]* in this schema:\n.*\Z")
_FACTS = re.compile(r"\n\nRemembered from earlier sessions:(\n.+)+")  # They come from the store.
_DIFF_LINES = 60


@define
class Matcher:
    redact: Callable[[str], str]  # Does to a live request what was done to the recorded ones.
    builtins: Collection[str]  # The names of our own tools, and the texts of our own prompts.
    _varying: set[str] = Factory(set)

    def steady(self, system: str) -> str:
        """A system prompt without its folder and date, which are masked in messages from now on."""
        for key, value in _VARYING.findall(system):
            if key in ("Working folder", "Date") and len(value) > 4:
                self._varying.add(value)
        # Instructions may come from above the working folder, wherever the checkout is.
        system = re.sub(r"(?m)^(Instructions from )(/.*/)?", r"\1*/", _FACTS.sub("", system))
        return self.mask(_VARYING.sub(r"\1: *", system))

    def diff(self, recorded: ModelRequest, live: ModelRequest) -> str:
        pairs = enumerate(zip(recorded.messages, live.messages, strict=False))
        same = {index for index, (old, new) in pairs if old == new}
        return self.lines(*(self._whole(request, same) for request in (recorded, live)))

    def own_diff(self, recorded: ModelRequest, live: ModelRequest, view: View) -> str:
        """The difference in the model, its settings, the prompts, and the choice of tools."""
        if live.purpose != "turn":
            return self._template_diff(recorded, view) if live.purpose == "summary" else ""
        # The user's messages that this request is the first to hold.
        said = (i.protected and isinstance(i.message, UserMessage) for i in reversed(view.history))
        new = sum(takewhile(bool, said))
        # A later version may offer more tools of its own, and hold back those of MCP servers.
        ours = {t.name for t in live.tools if t.name in self.builtins}
        skip = ours - {tool.name for tool in recorded.tools}
        prompted = bool(view.profile.prompt.strip()) and view.profile.prompt not in self.builtins
        return self.lines(*(self._own(each, new, prompted, skip) for each in (recorded, live)))

    def _template_diff(self, recorded: ModelRequest, view: View) -> str:
        config, sent = view.profile.compaction.config, self.mask(recorded.messages[-1].text)
        if not config or config.summary_prompt in self.builtins:
            return ""
        parts = self.mask(config.summary_prompt).split("{messages}")
        return self.lines([part for part in parts if part in sent], parts)

    def _whole(self, request: ModelRequest, skip: Collection[int]) -> list[str]:
        lines = [_settings(request), self.steady(request.system)]
        for tool in request.tools:
            schema = json.dumps(tool.parameters, ensure_ascii=False, sort_keys=True)
            lines.append(f"tool {tool.name}: {tool.description} {schema}")
        for index, message in enumerate(request.messages):
            if index not in skip:
                lines += [f"message {index + 1}, {type(message).__name__}:", *_content(message)]
        return lines

    def _own(
        self, request: ModelRequest, new: int, prompted: bool, skip: Collection[str]
    ) -> list[str]:
        lines = [_settings(request)]
        if prompted:  # It comes first, and the lines about the machine come next.
            lines.append(_SCHEMA.sub("", _VARYING.split(request.system)[0]).strip())
        for tool in sorted(request.tools, key=lambda tool: tool.name):
            if tool.name not in skip and not tool.name.startswith("mcp__"):
                own = f"{tool.description} {sorted(tool.parameters.get('properties', ()))}"
                lines.append(f"tool {tool.name}: {own * (tool.name not in self.builtins)}")
        for message in request.messages[len(request.messages) - new :]:
            lines += [_SCHEMA.sub("", line) for line in _content(message)]
        return lines

    def lines(self, recorded: Sequence[str], live: Sequence[str]) -> str:
        old, new = (self.mask("\n".join(lines)).splitlines() for lines in (recorded, live))
        lines = list(difflib.unified_diff(old, new, "recorded", "now", lineterm="", n=2))
        return "\n".join(lines[:_DIFF_LINES])

    def mask(self, text: str) -> str:
        text = self.redact(text)
        for value in sorted(self._varying, key=len, reverse=True):
            text = text.replace(value, "*")
        return _TEMPORARY.sub("*", text)


def _settings(request: ModelRequest) -> str:
    settings = (request.model, request.temperature, request.top_p, request.allow_calls)
    return "model {}, temperature {}, top_p {}, calls {}".format(*settings)


def _content(message: Message) -> list[str]:
    calls = [f"{call.name}({call.arguments})" for call in getattr(message, "calls", ())]
    images = [f"image {hash(image.data):x}" for image in getattr(message, "images", ())]
    return [message.text, *calls, *images]
