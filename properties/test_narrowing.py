"""No descendant, whatever it declares, may do what an ancestor may not."""

from hypothesis import given
from hypothesis import strategies as st

from effectagent.core.run.permissions import is_denied
from effectagent.domain import Access, AgentSpec, Profile, Rule, ToolSpec
from effectagent.features.profiles import resolve
from effectagent.rules import verdict

ORDER = ["allow", "ask", "deny"]
tools = st.sampled_from(["bash", "edit", "write", "read", "grep", "outside", "secret", "*", "?ash"])
patterns = st.sampled_from(["*", "git *", "git push*", "*.py", "src/*", "/tmp/*", "*.env", "rm *"])
rule_sets = st.lists(st.builds(Rule, tools, patterns, st.sampled_from(ORDER)), max_size=5).map(
    tuple
)
accesses = st.builds(
    lambda names, *rest: Access(names[0], *rest[:2], names[1], rest[2]),
    st.sampled_from(
        [("bash", ""), ("write", "edit"), ("edit", ""), ("grep", "read"), ("read", "")]
    ),
    st.sampled_from(["git status", "git push", "rm -r x", "src/a.py", "/tmp/a.py", ".env"]),
    st.sampled_from(["allow", "ask"]),
    st.sampled_from(["", "", "outside", "secret", "unparsed"]),
)
specs = st.builds(
    AgentSpec,
    st.just("child"),
    tools=st.none() | st.lists(tools).map(tuple),
    disallowed_tools=st.lists(tools, max_size=2).map(tuple),
    permissions=rule_sets,
)


@given(rule_sets, st.lists(st.tuples(specs, st.booleans()), max_size=6), accesses)
def test_each_generation_is_at_least_as_strict(callers, chain, access):
    above = Profile(rules=(callers,))
    for spec, child in chain:
        below = resolve(spec, above, None, child=child)
        mine, theirs = verdict(below.rules, access), verdict(above.rules, access)
        assert ORDER.index(mine) >= ORDER.index(theirs)
        assert mine == theirs or spec.permissions or spec.disallowed_tools
        above = below


@given(st.lists(rule_sets, min_size=1, max_size=3), accesses)
def test_a_tool_is_withheld_only_if_it_could_never_run(rules, access):
    if not access.guard and is_denied(rules, ToolSpec(access.tool, "", {}, family=access.family)):
        assert verdict(rules, access) == "deny"


@given(rule_sets, st.sampled_from(ORDER), accesses)
def test_the_callers_last_match_wins(earlier, action, access):
    assert verdict([(*earlier, Rule("*", "*", action))], access) == action
