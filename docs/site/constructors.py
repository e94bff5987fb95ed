"""A Griffe extension that shows the constructors which attrs writes when a class is made."""

import inspect

import attrs
import griffe


class Constructors(griffe.Extension):
    def on_class(self, *, cls, **_):
        if "__init__" in cls.members or not cls.docstring or not cls.decorators:
            return
        # A field that no docstring describes is private.
        described = "\n".join(each.docstring.value for each in (cls, *cls.mro()) if each.docstring)
        if "\nAttributes:" not in described and "\nArgs:" not in described:
            return
        kind = griffe.dynamic_import(cls.path)
        if not attrs.has(kind) or any(field.name[0] == "_" for field in attrs.fields(kind)):
            return
        parameters = [
            griffe.Parameter(
                name,
                annotation=annotation(cls, kind, parameter),
                kind=griffe.ParameterKind[parameter.kind.name.lower()],
                default=default(parameter),
            )
            for name, parameter in inspect.signature(kind).parameters.items()
            if f"\n    {name}: " in described
        ]
        own = griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)
        cls.set_member(
            "__init__", griffe.Function("__init__", parameters=griffe.Parameters(own, *parameters))
        )


def annotation(cls, kind, parameter):
    """A field with a converter takes more than it holds, such as a list for a tuple."""
    converts = attrs.fields_dict(kind)[parameter.name].converter
    if converts and isinstance(parameter.annotation, str):
        return parameter.annotation
    return cls.all_members[parameter.name].annotation


def default(parameter):
    if parameter.default is parameter.empty:
        return None
    shown = repr(parameter.default)
    return "..." if parameter.default is attrs.NOTHING or len(shown) > 30 else shown
