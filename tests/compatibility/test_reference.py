"""Every public name has an entry in the API reference, and a docstring whose examples run."""

import inspect
import re
import textwrap

from attrs import frozen

from tests.compatibility import reference, surface


def test_every_public_name_has_an_entry():
    assert reference.unlisted(reference.entries()) == [], "list them in docs/reference/"


def test_every_entry_is_a_public_name_and_stands_once():
    listed = reference.entries()
    assert sorted(listed) == sorted(set(listed) & dict(surface.exports()).keys())


def test_every_public_name_field_and_method_has_a_docstring():
    assert list(reference.undocumented(surface.exports())) == []


def test_every_service_states_its_laws():
    protocols = [v for _, v in surface.exports() if getattr(v, "_is_protocol", False)]
    assert [p.__name__ for p in protocols if "Laws:" not in p.__doc__] == ["Opening"]  # No service.


def test_a_missing_entry_is_found_under_each_spelling():
    listed = [name for name in reference.entries() if name != "effectagent.layers.store"]
    assert reference.unlisted(listed) == ["effectagent.layers.store"]


def test_missing_docstrings_are_found():
    @frozen
    class Loaf:
        """A loaf.

        Attributes:
            flour: What it is made of.
        """

        __module__ = "effectagent.bakery"
        flour: str
        grams: int

        def slice(self): ...

    def bake(): ...

    bake.__module__ = Loaf.__module__
    found = reference.undocumented([("Loaf", Loaf), ("bake", bake), ("OVENS", 2)])
    assert list(found) == ["Loaf.grams", "Loaf.slice", "bake", "OVENS"]


def test_a_site_that_lacks_a_method_is_found(tmp_path):
    (tmp_path / "reference").mkdir()
    (tmp_path / "reference/agent.html").write_text('<h3 id="effectagent.Agent">')
    missing = set(reference.unrendered(tmp_path))
    assert "effectagent.Agent.ask" in missing and "effectagent.Agent" not in missing


def test_the_examples_in_docstrings_run():
    """Blocks fenced as `py` are fragments, so they are only compiled."""
    values = [value for _, value in surface.exports()]
    values += [m for v in values if inspect.isclass(v) for _, m in inspect.getmembers(v)]
    texts = {inspect.cleandoc(v.__doc__) for v in values if isinstance(v.__doc__, str)}
    examples = re.findall(r"^```(python|py)\n(.*?)^```", "\n".join(texts), re.DOTALL | re.MULTILINE)
    assert len(examples) > 10
    for language, code in examples:
        if language == "python":
            exec(code, {"__name__": __name__})
        else:
            compile(f"async def example():\n{textwrap.indent(code, '  ')}", "docstring", "exec")
