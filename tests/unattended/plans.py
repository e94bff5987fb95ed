"""A model that follows the plan which its prompt names, however its steps fall in time."""

from effectagent import Agent
from effectagent.kernel import service, sleep
from effectagent.services import Sessions
from effectagent.testing import FunctionModel, StrictModel, call

NOTICE = "[Not from the user"


def behind(prompt, **more):
    return call("task", agent="helper", prompt=prompt, background=True, **more)


def job(id, action="read", **more):
    return call("job", id=id, action=action, **more)


def nap(seconds: float):
    """Take some time."""
    yield from sleep(seconds)
    return "Rested."


def deploy() -> str:
    """Deploy."""
    return "Deployed."


def team(**options):
    helper = Agent(name="helper", tools=[nap, deploy, "task"])
    return Agent(**{"tools": [nap, deploy], "subagents": [helper], **options})


def following(requests=None, **plans):
    """Past its plan, an agent answers with all the notices that it has had."""

    def decide(request):
        if request.purpose != "turn":
            return "Work is under way."
        if requests is not None:
            requests.append(request)
        view = yield from service(Sessions).view(request.source.session)
        name = next(item.message.text for item in view.history if item.id in view.requests)
        if view.replies < len(plan := plans.get(name, ())):
            return plan[view.replies]
        notices = sorted(m.text for m in request.messages if m.text.startswith(NOTICE))
        return "\n".join([f"Finished {name}.", *notices])

    return StrictModel(FunctionModel(decide))
