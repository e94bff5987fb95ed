"""Test suites for people who write services. They need the `testing` extra."""

from abc import ABC, abstractmethod
from typing import Any

from effectagent import Agent, CompactionConfig, run_pure
from effectagent.domain import ContextOverflow, ModelRequest
from effectagent.kernel import Effect, Interpreter, Layer, service
from effectagent.services import Compaction, Sessions, Store
from effectagent.testing import ScriptedModel, StrictModel, call, crash_everywhere, doubles
from effectagent.testing.model_contract import ModelContract
from effectagent.testing.store_contract import StoreContract

__all__ = ["CompactionContract", "ModelContract", "StoreContract"]

_TASK = "Read every page, and keep to ticket QX-17."
_WINDOW = 4096
_compaction = service(Compaction)
_view, _log = service(Sessions).view("s"), service(Store).read("s")


def page(number: int) -> str:
    """Read a page."""
    return f"Page {number}. " + "words and more words " * 60


class CompactionContract(ABC):
    """The tests that every `Compaction` must pass. Subclass it as `Test...`, and write `layer`."""

    @abstractmethod
    def layer(self) -> Layer:
        """Give a layer that provides your strategy."""

    def _world(self, pages: int, advertised: int = _WINDOW) -> Interpreter:
        lines = [["Thinking. " * 40, call("page", number=n)] for n in range(pages)]
        self.script = ScriptedModel(*lines, "Done.")  # type: ignore[arg-type]
        self.model = StrictModel(self.script, _WINDOW, advertised=advertised)
        self.interpreter = doubles(self.model).add(self.layer())
        return self.interpreter

    def _do(self, effect: Effect[Any, Any]) -> Any:
        return run_pure(effect, self.interpreter).unwrap()

    def _finished(self, pages: int, **options: Any) -> Any:
        self._world(pages)
        self._do(Agent(tools=[page], **options).ask(_TASK, session="s"))
        return self._do(_view)

    def _turns(self) -> list[ModelRequest]:
        return [request for request in self.script.requests if request.purpose == "turn"]

    def test_a_long_run_stays_inside_the_window_and_keeps_its_request_verbatim(self) -> None:
        view = self._finished(60)
        assert view.answer == "Done." and self.model.refusals == [] and view.compactions
        assert all(_TASK in [m.text for m in request.messages] for request in self._turns())

    def test_it_does_not_compact_at_every_step(self) -> None:
        compactions = self._finished(60).compactions
        advice = "make the trigger fire later, or keep the summary from growing"
        assert compactions <= 20, f"{compactions} compactions in 60 steps is over 20: {advice}"

    def test_it_recovers_from_a_refusal(self) -> None:
        self._world(30, advertised=1_000_000)
        assert self._do(Agent(tools=[page]).ask(_TASK)).text == "Done."
        assert self.model.refusals
        assert all(isinstance(refusal, ContextOverflow) for refusal in self.model.refusals)

    def test_the_message_trigger_acts(self) -> None:
        assert self._finished(6, compaction=CompactionConfig(trigger_messages=8)).compactions
        assert max(len(request.messages) for request in self._turns()) < 8

    def test_it_never_overflows_when_disabled(self) -> None:
        view = self._finished(2, compaction=False, context_window=500)
        assert view.tokens > 500
        assert self._do(_compaction.is_overflow(view)) is False

    def test_create_only_appends_a_marker(self) -> None:
        before, log = self._finished(3), self._do(_log)
        asked = len(self.script.requests)
        self._do(_compaction.create("s", auto=False, focus="page 2"))
        after = self._do(_view)
        assert after.pending and after.history == before.history
        assert self._do(_log)[: len(log)] == log and len(self.script.requests) == asked

    def test_a_finished_run_stays_finished_and_its_log_whole(self) -> None:
        before, log = self._finished(3), self._do(_log)
        after = self._do(Agent(tools=[page]).compact("s"))
        assert after.tokens < before.tokens
        assert (after.answer, after.pending) == ("Done.", None)
        assert self._do(_log)[: len(log)] == log

    def test_a_second_prune_changes_nothing(self) -> None:
        self._finished(5)
        self._do(_compaction.prune("s"))
        log = self._do(_log)
        assert self._do(_compaction.prune("s")).results == 0
        assert self._do(_log) == log

    def test_it_survives_a_crash_at_any_point(self) -> None:
        agent = Agent(tools=[page], compaction=CompactionConfig(trigger_messages=5))
        outcomes = crash_everywhere(agent, _TASK, lambda: self._world(2))
        assert {outcome.unwrap().text for outcome in outcomes} == {"Done."}
