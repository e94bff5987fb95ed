"""Reading what a provider says went wrong, whether in a status, a body or a stream."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from effectagent.domain import ContextOverflow, ModelError

_OVERFLOW = (
    r"context_length_exceeded|exceed_context_size_error|prompt is too long|input is too long"
    r"|exceeds the context window|maximum context length|input tokens exceed the configured limit"
    r"|input token count.{0,40}exceeds the maximum|maximum prompt length is"
    r"|reduce the length of the messages|exceeds the available context size"
    r"|greater than the context length|longer than the model.s context length"
    r"|exceeded model token limit|context window exceeds limit|range of input length should be"
    r"|exceed context limit|context size has been exceeded|request_too_large"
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
    r"\d(?: tokens)? ?> ?#",
    r"(?:limit|maximum|max)(?: is| of)?[ :(=]{1,3}# tokens",
)
_NUMBER = r"(\d{1,3}(?:,\d{3}){1,2}|\d{3,9})\b"

_QUOTA = (
    r"insufficient.(quota|balance|credits)|credit balance is too low|billing_(error|hard_limit)"
    r"|exceeded_current_quota"
)
_RATE = r"rate.?limit|too many requests|tokens per min|throttl|resource_exhausted"
_AUTH = r"authentication_error|permission_error|invalid.api.key|api key not valid"
# Inside a 200 stream these are all that tells a bad request from a bad moment.
_INVALID = r"invalid_request|invalid_prompt|invalid_image|not_found_error|badrequest"
_INCURABLE = r"failed to parse tool call arguments|image input is not supported"  # llama.cpp's 500s


class Fault(Exception):
    """Carries an error to the router, with all that the server said, in lower case."""

    def __init__(self, error: ModelError, said: str = "") -> None:
        self.error, self.said = error, said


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


def _wait(headers: Mapping[str, str], said: str) -> float | None:
    from email.utils import parsedate_to_datetime

    for name, scale in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"\d{1,12}(\.\d+)?", headers.get(name, "")):
            return float(headers[name]) / scale
    with suppress(ValueError, OverflowError):
        return max(
            0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time()
        )
    found = re.search(r"(?:retry|try again) in (\d{1,9}(?:\.\d+)?) ?(m?)s", said)
    return float(found[1]) / (1000 if found[2] else 1) if found else None


def refusal(status: int, body: Any, headers: Mapping[str, str]) -> Fault:
    """Classify an error. A `status` of 200 means that it came inside a reply."""
    error = _inner(body)
    message = _message(error)
    labels = (error.get(name) or "" for name in ("type", "code", "status", "param"))
    said = " ".join([*map(str, labels), *message[:10_000].split()]).lower()
    if status == 200 and re.fullmatch(r"[45]\d\d", str(error.get("code"))):
        status = int(error["code"])
    wait = _wait(headers, said)

    def says(pattern: str) -> bool:
        return re.search(pattern, said) is not None

    # Gemini words its per-minute limits as a spent quota, but says when to come back.
    if status == 402 or says(_QUOTA) or (says("exceeded your current quota") and wait is None):
        return Fault(ModelError(message, "quota"), said)
    if status == 429 or says(_RATE):
        return Fault(ModelError(message, "rate_limit", wait), said)
    if status == 413 or says(_OVERFLOW):
        return Fault(ContextOverflow(message, limit=_limit(error, said)), said)
    if status in (401, 403) or says(_AUTH):
        return Fault(ModelError(message, "auth"), said)
    if status == 408:
        return Fault(ModelError(message, "timeout", wait), said)
    passing = status == 409 or status >= 500 or (status == 200 and not says(_INVALID))
    if passing and not says(_INCURABLE):
        return Fault(ModelError(message, "server", wait), said)
    return Fault(ModelError(message, "invalid"), said)
