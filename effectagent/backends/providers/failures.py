"""Reading what a provider says went wrong, whether in a status, a body or a stream."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from attrs import evolve

from effectagent.domain import ContextOverflow, ModelError, ModelRefused

_OVERFLOW = (
    r"context_length_exceeded|exceed_context_size_error|prompt is too long|input is too long"
    r"|exceeds the context window|maximum context length|input tokens exceed the configured limit"
    r"|input token count.{0,40}exceeds the maximum|maximum prompt length is"
    r"|reduce the length of the messages|exceeds the available context size"
    r"|greater than the context length|longer than the model.s context length"
    r"|exceeded model token limit|context window exceeds limit|range of input length should be"
    r"|exceed context limit|context size has been exceeded|request_too_large"
    r"|(prompt|input) exceeds (the )?max(imum)? length|prompt too long|prompt ?超长"
    r"|context.(window|length|limit).(is |was )?exceeded|exceed(s|ed) (the )?(model.s )?"
    r"(max(imum)? )?(context (length|size|window)|allowed input length)|max_prompt_tokens_exceeded"
    r"|prompt token count of \d+ exceeds|but the configured context size is|token limit exceeded"
    r"|max_new_tokens. must be <=|too many (input |total text )?(tokens|bytes)(?!,? (please|per))"
)

# Where the limit stands in each wording, as #. It is often not the first number.
_LIMITS = (
    r"n_ctx\W{1,3}#",
    r"# maximum",
    r"maximum (?:context|prompt) length(?: is| of)?\W{1,3}#",
    r"(?:configured limit|context (?:window|size|length))(?: of| is)?(?: only)?\W{1,3}#",
    r"exceeds the maximum[a-z ]*\W{0,3}#",
    r"model token limit\W{1,3}#",
    r"window exceeds limit\W{1,3}(?!2013\b)#",  # 2013 is MiniMax's error code.
    r"should be \[\d+, ?#",
    r"exceeds the limit of #",
    r"must be <= #",
    r"\d(?: tokens)? ?> ?#",
    r"(?:limit|maximum|max)(?: is| of)?[ :(=]{1,3}# tokens",
)
_NUMBER = r"(\d{1,3}(?:,\d{3}){1,2}|\d{3,9})\b"

_QUOTA = (
    r"insufficient.(quota|balance|credits)|credit balance is too low|billing_(error|hard_limit)"
    r"|exceeded_current_quota|usage_limit_reached|usage_not_included|spending limit"
)
_RATE = r"rate.?limit|too many requests|tokens per min|throttl|resource_exhausted"
_AUTH = r"authentication_error|permission_error|invalid.api.key|api key not valid"
# Inside a 200 stream these are all that tells a bad request from a bad moment.
_INVALID = (
    r"invalid.(request|prompt|argument|value)|not_found|badrequest|validationexception"
    r"|data_residency|\b(invalid|unsupported|empty)_\w*image|\bimage_(too|file|parse)|_download_image"
)
_POLICY = (
    r"\b\w+_policy(_violation)?\b|content.filter|content management policy|usage polic"
    r"|data_inspection_failed|moderation|responsibleai"
)
# Local servers answer these with a 500, though the same request always fails.
_INCURABLE = (
    r"failed to parse tool call arguments|image input is not supported|with a length of 9"
    r"|roles must alternate|after role .tool|json schema conversion failed"
)
# The server could not read what the model wrote. Groq has codes for it, and Ollama has words.
_MALFORMED = (
    r"tool_use_failed|output_parse_failed|json_validate_failed|tool call validation failed"
    r"|failed to call a function|error parsing tool call|malformed_function_call"
    r"|invalid sequence as part of tooluse"
)
_TOO_HIGH = r"max(imum |_)tokens.{0,60}(\d > |exceed|range|too (large|high)|less than|at most|<=)"
_OUTPUT_CAP = r"(?:\d > |limit of |equal to |at most |<= ?|\[1, ?)`?" + _NUMBER
_INPUT = r"(\d{1,9})(?: \+ \d+ > | in the messages| input tokens \()"
_ALLOWANCE = r"limit:? (\d[\d,]{0,14})\W+(?:used:? [\d,]+\W+)?requested:? ~?(\d[\d,]{0,14})"


class Fault(Exception):
    """Carries an error to the router, with all that the server said, in lower case."""

    def __init__(self, error: ModelError, said: str = "", excess: int = 0) -> None:
        self.error, self.said = error, said
        self.excess = excess  # The tokens by which the request is over a limit for a minute.
        self.words = error.message  # The server's own, with no address or advice.

    @property
    def malformed(self) -> bool:
        """Whether the request was sound, and the model's reply was not."""
        return type(self.error) is ModelError and re.search(_MALFORMED, self.said) is not None


def _inner(body: Any) -> Mapping[str, Any]:
    """The object that holds the message, out of whatever it is wrapped in."""
    if isinstance(body, list) and body:
        return _inner(body[0])
    if not isinstance(body, dict):
        return {"message": body}
    for wrapper in ("error", "detail"):
        if body.get(wrapper) and (isinstance(body[wrapper], dict) or not body.get("message")):
            return {**body, "code": body.get("code"), **_inner(body[wrapper])}
    return body


def _message(error: Mapping[str, Any]) -> str:
    """Never the whole body if there is less: it may echo the request, and so say anything."""
    metadata = error.get("metadata")  # OpenRouter keeps its upstream's error here.
    upstream = metadata.get("raw") if isinstance(metadata, dict) else None
    parts = [error.get("message"), error.get("msg"), error.get("loc"), upstream]
    if not any(parts) and "message" not in error:
        return json.dumps(error, ensure_ascii=False)
    return " ".join(str(part) for part in parts if part)


def _limit(error: Mapping[str, Any], said: str) -> int | None:
    if isinstance(error.get("n_ctx"), int) and error["n_ctx"] > 0:
        return int(error["n_ctx"])
    for pattern in _LIMITS:
        if found := re.search(pattern.replace("#", _NUMBER) + r"(?! bytes| char)", said):
            return int(found[1].replace(",", "")) or None
    return None


def output_cap(fault: Fault, sent: int) -> int:
    """A lower `max_tokens` to try, if the one that was sent is refused as too high."""
    if type(fault.error) is not ModelError or not re.search(_TOO_HIGH, fault.said):
        return 0
    named = [int(number.replace(",", "")) for number in re.findall(_OUTPUT_CAP, fault.said)]
    return next((cap for cap in (*named, 64_000, 32_000, 8192, 4096) if 0 < cap < sent), 0)


def reply_room(fault: Fault, sent: int) -> int:
    """The room for a reply, if a refusal counts the `sent` limit of one and leaves enough."""
    limit, used = getattr(fault.error, "limit", 0) or 0, re.search(_INPUT, fault.said)
    if used and (left := limit - int(used[1])) >= min(20_000, limit // 4):
        return left
    return sent - fault.excess


def _wait(headers: Mapping[str, str], said: str) -> float | None:
    given = headers.get("retry-after", "")
    for number, scale in ((headers.get("retry-after-ms", ""), 1000), (given, 1)):
        if re.fullmatch(r"\d{1,12}(\.\d+)?", number):
            return float(number) / scale
    with suppress(ValueError, OverflowError):
        from email.utils import parsedate_to_datetime

        return max(0, parsedate_to_datetime(given).timestamp() - time.time())
    found = re.search(r"(?:retry|try again) in (\d{1,9}(?:\.\d+)?) ?(m?)s", said)
    return float(found[1]) / (1000 if found[2] else 1) if found else None


def refusal(status: int, body: Any, headers: Mapping[str, str]) -> Fault:
    """Classify an error. A `status` of 200 means that it came inside a reply."""
    error = _inner(body)
    message = _message(error)
    labels = (error.get(name) or "" for name in ("type", "code", "status", "param"))
    said = " ".join([*map(str, labels), *message[:10_000].split()]).lower()
    for name in ("code", "status_code"):
        if status == 200 and re.fullmatch(r"[45]\d\d", str(error.get(name))):
            status = int(error[name])
    wait, asked = _wait(headers, said), re.search(_ALLOWANCE, said)
    # A request over a whole minute's tokens can never pass, so waiting is no use.
    if asked and re.search(r"tokens.per.(min|hour|day)|tpm\b|^tokens ", said):
        limit, requested = (int(number.replace(",", "")) for number in asked.groups())
        if requested > limit == 0:
            return Fault(ModelError(message, "quota"), said)
        if requested > limit:  # A shorter prompt would not help with a limit on output.
            of_output = re.search(r"output tokens per|\botpm\b", said)
            final = ModelError(message, "rate_limit", final=True)
            over = final if of_output else ContextOverflow(message, limit=limit)
            return Fault(over, said, requested - limit)
    found = _classified(status, error, message, said, wait)
    retry = headers.get("x-should-retry", "").strip().lower()
    if retry == "false" and found.transient:
        found = evolve(found, final=True)
    elif retry == "true" and type(found) is ModelError and found.kind == "invalid":
        found = ModelError(message, "server", wait)
    return Fault(found, said)


def _classified(
    status: int, error: Mapping[str, Any], message: str, said: str, wait: float | None
) -> ModelError:
    def says(pattern: str) -> bool:
        return re.search(pattern, said) is not None

    if error.get("failed_generation") is not None or says(r"^\S* ?tool_use_failed"):
        return ModelError(message)  # It may quote the model, and so say anything.
    # Gemini words its per-minute limits as a spent quota, but says when to come back.
    if status == 402 or says(_QUOTA) or (says("exceeded your current quota") and wait is None):
        return ModelError(message, "quota")
    if status == 429 or says(_RATE):
        return ModelError(message, "rate_limit", wait)
    if status == 413 or says(_OVERFLOW) or str(error.get("code")) == "1261":  # That is Z.ai's.
        return ContextOverflow(message, limit=_limit(error, said))
    if status in (200, 400, 403) and says(_POLICY):
        return ModelRefused(message)
    if status in (401, 403) or says(_AUTH):
        return ModelError(message, "auth")
    if status == 408:
        return ModelError(message, "timeout", wait)
    passing = status in (409, 424, 498) or status >= 500 or (status == 200 and not says(_INVALID))
    if passing and status not in (501, 505) and not says(_INCURABLE):
        return ModelError(message, "server", wait)
    return ModelError(message, "invalid")
