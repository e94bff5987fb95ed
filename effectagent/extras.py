"""Optional dependencies."""

from importlib.util import find_spec

_MODULES = {
    "a2a": ("a2a", "uvicorn"),
    "acp": ("acp",),
    "ag-ui": ("ag_ui", "sse_starlette"),
    "code": ("pydantic_monty",),
    "mcp": ("mcp",),
    "otel": ("opentelemetry",),
    "postgres": ("psycopg",),
    "temporal": ("temporalio",),
    "testing": ("hypothesis", "hypothesis_jsonschema", "pytest"),
}


class MissingExtra(ImportError):
    """A feature needs packages that the default install leaves out."""


def how_to_install(extra: str) -> str:
    return f"in effectagent's folder, run pip install '.[{extra}]'"


def require(extra: str) -> None:
    if not all(find_spec(module) for module in _MODULES[extra]):
        raise MissingExtra(f"this needs the {extra} extra: {how_to_install(extra)}")
