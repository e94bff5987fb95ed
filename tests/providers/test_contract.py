"""Every adapter over real HTTP on both event loops, and a double in memory."""

from contextlib import contextmanager

import pytest
from attrs import frozen

from effectagent.backends.providers import providers
from effectagent.domain import ModelError, ModelInfo
from effectagent.kernel import fail, provide, succeed
from effectagent.services import Model
from effectagent.testing.contracts import ModelContract
from tests.standins.chat import ChatServer
from tests.standins.messages import MessagesServer
from tests.standins.responses import ResponsesServer


class TestAdapters(ModelContract):
    @pytest.fixture(autouse=True, params=["asyncio", "trio"])
    def _backend(self, request):
        self.backend = request.param

    @pytest.fixture(autouse=True, params=[ChatServer, ResponsesServer, MessagesServer])
    def _api(self, request):
        self.api, self.model = request.param, f"{request.param.provider}/stand-in"
        self.thinks = "sent_back" in request.node.name

    @contextmanager
    def serve(self, answer):
        with self.api(answer, thinks=self.thinks) as server:
            yield providers(base_url=server.url)
        assert server.refusals == []


@frozen
class Double:
    answer: object

    def info(self, model):
        return succeed(ModelInfo(1000))

    def complete(self, request):
        answer = self.answer(request)
        return fail(answer) if isinstance(answer, ModelError) else succeed(answer)


class TestDouble(ModelContract):
    @contextmanager
    def serve(self, answer):
        yield provide(Model).value(Double(answer))
