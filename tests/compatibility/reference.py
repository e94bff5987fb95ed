"""Checks that the API reference covers the public surface. Run this file on a built site."""

import ast
import importlib
import inspect
import itertools
import re
import sys
from pathlib import Path

import attrs

from effectagent.kernel import Clock
from tests.compatibility import surface

ROOT = Path(__file__).parents[2]
SERVICES = surface.published("effectagent.services") | {"Clock": Clock}


def entries():
    """The names that the reference's pages list."""
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    return re.findall(r"^::: (\S+)$", pages, re.MULTILINE)


def unlisted(listed):
    """The public names with no entry. One entry serves all the spellings of a name."""
    public = dict(surface.exports())
    found = {(path.rpartition(".")[2], id(public.get(path))) for path in listed}
    return [p for p, value in public.items() if (p.rpartition(".")[2], id(value)) not in found]


def described_constants():
    """Aliases and constants have no `__doc__` of their own, so theirs is read from the source."""
    found = set()
    for path in ROOT.glob("effectagent/**/*.py"):
        for node, after in itertools.pairwise(ast.parse(path.read_text()).body):
            text = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
            if text and isinstance(node, ast.Assign | ast.AnnAssign):
                found.add(ast.unparse(getattr(node, "target", None) or node.targets[0]))
    return found


def is_in_docstring(kind, member):
    """Whether a class describes a field, or names the service that describes a method."""
    text = "\n".join(inspect.cleandoc(base.__doc__ or "") for base in kind.__mro__)
    named = [
        SERVICES[name] for name in re.findall(r"`(\w+)`", kind.__doc__ or "") if name in SERVICES
    ]
    is_method = inspect.isroutine(getattr(kind, member, None))
    if is_method:
        return f"\n    {member}: " in text or any(member in dir(each) for each in named)
    is_field = attrs.has(kind) and member in attrs.fields_dict(kind)
    return f"\n    {member}: " in text or (is_field and f"`{member}`" in text)


def has_docstring(kind, member):
    value = inspect.getattr_static(kind, member, None)
    is_code = inspect.isfunction(value) or isinstance(value, property | classmethod)
    cached = getattr(getattr(kind, "__getattr__", None), "__defaults__", None) or [{}]
    if member in cached[0]:  # attrs moves the cached properties of a slotted class there.
        return bool(cached[0][member].__doc__)
    return is_code and bool(inspect.getdoc(getattr(kind, member)))


def undocumented(exports):
    """The public names, fields and methods that nothing describes."""
    constants = described_constants()
    for path, value in exports:
        ours = getattr(value, "__module__", "").startswith("effectagent")
        if not (value.__doc__ if ours else path.rpartition(".")[2] in constants):
            yield path
        if inspect.isclass(value):
            for member in sorted(surface.attributes(value)):
                if not (has_docstring(value, member) or is_in_docstring(value, member)):
                    yield f"{path}.{member}"


def unrendered(site):
    """The names and methods that have a docstring, but that the built site does not show."""
    html = "".join(page.read_text() for page in site.glob("reference/*.html"))
    for path in entries():
        module, _, name = path.rpartition(".")
        value = getattr(importlib.import_module(module), name)
        members = surface.attributes(value) if inspect.isclass(value) else ()
        own = [m for m in members if not is_in_docstring(value, m) and not is_inherited(value, m)]
        yield from (p for p in [path, *(f"{path}.{m}" for m in own)] if f'id="{p}"' not in html)


def is_inherited(kind, member):
    """Whether a public base class has the member, and so shows it."""
    public = [value for _, value in surface.exports()]
    return any(base in public and member in dir(base) for base in kind.__mro__[1:])


if __name__ == "__main__":
    sys.exit("".join(f"not in the site: {p}\n" for p in unrendered(Path(sys.argv[1]))) or 0)
