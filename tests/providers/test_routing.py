"""Names, addresses, keys, clients and settings; windows and prices."""

import subprocess
import sys

import anthropic
import anyio
import openai
import pytest

from effectagent.backends.providers import PROVIDERS, catalog, model_problem, providers
from effectagent.backends.runtimes.live import run, run_sync
from effectagent.domain import AssistantMessage, ModelInfo, Reply, Usage
from effectagent.kernel import gather
from tests.providers.support import MODEL, ask, aws_frame, complete, each_api, info, wired
from tests.standins.chat import ChatServer, chunk
from tests.standins.messages import MessagesServer
from tests.standins.responses import ResponsesServer
from tests.standins.server import SILENCE, Raw, Seen, in_turn
from tests.timing import limits

URL = "http://localhost:8080/v1"


@pytest.mark.parametrize(
    ("name", "url", "words"),
    [
        (None, None, "no model is named"),
        (" ", None, "EFFECTAGENT_MODEL"),
        ("gpt-5", None, "PROVIDER/NAME"),
        ("openai/", None, "PROVIDER/NAME"),
        ("antropic/x", None, "did you mean 'anthropic'?"),
        ("acme/x", None, "the providers are compatible, openai"),
        ("compatible/x", None, "--base-url"),
        ("azure/x", None, "AZURE_OPENAI_ENDPOINT"),
        *(
            ("openai/x", url, "not a valid http(s) URL")
            for url in (
                "localhost:8080",
                "ftp://h",
                "http://",
                "http://h:port",
                "http://[",
                "http://a b",
            )
        ),
    ],
)
def test_a_bad_name_or_url_says_what_to_do(name, url, words):
    assert words in model_problem(name, url)


def test_good_names_have_no_problem():
    assert [model_problem(f"{name.title()}/org/x", URL) for name in PROVIDERS] == [None] * len(
        PROVIDERS
    )
    assert model_problem("ollama/x", None) is None


@pytest.mark.parametrize("call", [ask, info])
def test_an_unknown_provider_is_invalid(call):
    with ChatServer() as server:
        error = call(server, "opnai/x").failure()
    assert (error.kind, error.message) == ("invalid", model_problem("opnai/x", None))


@pytest.mark.parametrize(
    "provider", ["ollama", "gemini", "deepseek", "kimi", "openrouter", "mistral", "groq", "xai"]
)
def test_a_preset_sends_its_own_key_and_the_whole_name(provider, monkeypatch):
    monkeypatch.setenv(catalog.PRESETS[provider].keys[0], " its-own\r\n")
    monkeypatch.setenv("OPENAI_ORG_ID", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nauthorization: private")
    with ChatServer(key="its-own") as server:
        ask(server, f"{provider}/org/name:tag").unwrap()
    assert server.requests[0].model == "org/name:tag"
    assert "private" not in str(server.requests[0].headers)


@pytest.mark.parametrize("call", [ask, info])
@pytest.mark.parametrize("provider", [p for p in PROVIDERS if catalog.PRESETS[p].needs_key])
def test_a_missing_key_names_its_variable(provider, call, monkeypatch):
    variable = catalog.PRESETS[provider].keys[0]
    monkeypatch.setenv(variable, "")
    with ChatServer() as server:
        error = call(server, f"{provider}/x").failure()
    assert (error.kind, server.connections) == ("auth", [])
    assert f"set {variable}" in error.message


def test_a_mangled_key_is_not_shown(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "“sk-secret”")
    with ResponsesServer() as server:
        error = ask(server).failure()
    assert (error.kind, "secret" in error.message) == ("auth", False)


def test_compatible_needs_a_key_only_if_its_server_does(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    with ChatServer() as server:
        ask(server).unwrap()
        assert "authorization" not in server.requests[0].headers
        server.key = "wanted"
        for call in (ask, info):
            assert "set COMPATIBLE_API_KEY" in call(server).failure().message


def test_the_openai_key_goes_only_where_it_was_meant_to(monkeypatch):
    def key(url):
        return catalog.key("compatible", url)[1]

    assert key(URL) == key("https://api.openai.com/v1") == "test"
    assert key("https://llm.example/v1") == key("http://localhost.example/v1") == ""
    assert key("http://api.openai.com/v1") == ""
    monkeypatch.setenv("OPENAI_BASE_URL", "https://llm.example")
    assert (key("https://llm.example/v1"), key("https://other.example/v1")) == ("test", "")
    monkeypatch.setenv("COMPATIBLE_API_KEY", "own")
    assert key(URL) == key("https://other.example/v1") == "own"


@each_api
@pytest.mark.parametrize("path", ["", "/", "/v1/", "endpoint", "/v1?version=2"])
def test_a_base_url_is_taken_as_people_write_it(api, path):
    with api() as server:
        ask(server, base_url=server.root + path.replace("endpoint", api.endpoint)).unwrap()
    assert server.requests[0].path == api.endpoint + path[3:] * ("?" in path)


@each_api
def test_a_base_url_for_another_provider_leaves_the_usual_variable_in_force(api, monkeypatch):
    with api() as server, ChatServer() as other:
        sdk = "ANTHROPIC" if api is MessagesServer else "OPENAI"
        monkeypatch.setenv(f"{sdk}_BASE_URL", server.url)
        both = gather([complete(server), complete(other, model="kimi/x")])
        run_sync(both, wired(other, base_url_for="kimi")).unwrap()
    assert (len(server.requests), len(other.requests)) == (1, 1)


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("box", "http://box:11434/v1"),
        ("box:1", "http://box:1/v1"),
        ("https://box/", "https://box/v1"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(host, url, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert catalog.address("ollama", None) == url


def test_a_wrong_path_names_the_url_that_was_tried():
    with ChatServer() as server:
        message = ask(server, base_url=f"{server.root}/api").failure().message
    assert message.startswith(f"{server.root}/api/chat/completions answered 404")


def _through(client, server, name):
    async def main():
        async with client:
            interpreter = wired(server, clients={name.partition("/")[0]: client})
            result = await run(complete(server, model=name), interpreter)
            assert not client.is_closed()
            return result

    return anyio.run(main)


@pytest.mark.parametrize(
    ("api", "name"), [(ChatServer, "mine"), (ResponsesServer, "openai"), (MessagesServer, "mine")]
)
def test_a_client_of_the_users_is_used_once_and_left_open(api, name):
    with api(in_turn(Raw("Busy, own-key.", 503)), key="own-key") as server:
        if api is MessagesServer:
            client = anthropic.AsyncAnthropic(api_key="own-key", base_url=server.root)
        else:
            client = openai.AsyncOpenAI(api_key="own-key", base_url=server.url)
        assert _through(client, server, f"{name}/x").failure().message.endswith("Busy, ***.")
    assert len(server.requests) == 1


def test_an_azure_client_routes_by_deployment():
    with ChatServer() as server:
        server.endpoint = "/openai/deployments/mine/chat/completions"
        client = openai.AsyncAzureOpenAI(azure_endpoint=server.root, api_key="k", api_version="1")
        assert _through(client, server, "azure/mine").unwrap().message.text == "Done."
    assert server.requests[0].headers["api-key"] == "k"


def test_a_bedrock_client_streams_in_its_own_framing():
    pytest.importorskip("botocore")
    with MessagesServer() as server:
        events = server.stream(Reply(AssistantMessage("From afar."), Usage(5, 2)), Seen("", "", ()))
        kind = {"content-type": "application/vnd.amazon.eventstream"}
        paths = []
        server.respond = lambda _, path, *__: (
            paths.append(path) or Raw([*map(aws_frame, events)], 200, kind)
        )
        client = anthropic.AsyncAnthropicBedrock(api_key="k", aws_region="r", base_url=server.root)
        reply = _through(client, server, "bedrock/claude").unwrap()
    assert (reply.message.text, reply.usage.total) == ("From afar.", 7)
    assert paths == ["/model/claude/invoke-with-response-stream"]


def test_settings_for_a_model_beat_those_for_its_provider():
    settings = {
        "compatible": {"seed": 1, "top_k": 5, "stream_options": None},
        "compatible/stand-in": {"seed": 2},
        "compatible/other": {"seed": 3},
    }
    with ChatServer() as server:
        ask(server, settings=settings).unwrap()
    body = server.requests[0].body
    assert (body["seed"], body["top_k"], "stream_options" in body) == (2, 5, False)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"settings": {"opnai": {}}}, "did you mean 'openai'"),
        ({"settings": {"openai": {"input": []}}}, "cannot replace 'input'"),
        ({"settings": {"openai": {"seed": object()}}}, "JSON"),
        ({"clients": {"mine": object()}}, "async SDK client"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_bad_arguments_fail_at_once(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        providers(**options)


def test_a_sync_client_is_refused():
    with openai.OpenAI() as client, pytest.raises(TypeError, match="not OpenAI"):
        providers(clients={"openai": client})


def test_opening_the_layer_imports_no_sdk():
    code = """if True:
        import sys
        from effectagent.kernel import succeed
        from effectagent.backends.runtimes.live import run_sync
        from effectagent.backends.providers import providers
        from effectagent.kernel import Interpreter, provide
        from effectagent.services import Events
        class Quiet:
            def emit(self, event): ...
        run_sync(succeed(1), Interpreter(provide(Events).value(Quiet()), providers())).unwrap()
        print(sys.modules.keys() & {"openai", "anthropic", "genai_prices", "httpx2"})
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@each_api
def test_the_window_comes_from_the_server_and_is_asked_for_once(api):
    with api(window=5000) as server:
        infos = run_sync(gather([MODEL.info(server.model)] * 5), wired(server)).unwrap()
    assert infos == [ModelInfo(5000)] * 5
    assert len(server.gets) == len(set(server.gets))


@each_api
def test_llama_cpp_gives_its_window_at_props(api):
    with api(routes={"/props": Raw({"default_generation_settings": {"n_ctx": 2048}})}) as server:
        assert info(server, f"{api.provider}/gpt-4o").unwrap() == ModelInfo(2048)


def test_gemini_gives_its_window_at_its_native_route():
    with ChatServer(routes={"/v1beta/models/g": Raw({"inputTokenLimit": 777_000})}) as server:
        assert (
            info(server, "gemini/g", base_url=f"{server.root}/v1beta/openai").unwrap().window
            == 777_000
        )


def test_else_the_window_comes_from_the_price_table():
    with MessagesServer(tells_window=False) as server:
        assert info(server, "anthropic/claude-haiku-4-5").unwrap() == ModelInfo(200_000)


@pytest.mark.parametrize(
    "junk",
    [
        Raw("Not Found", 404),
        Raw("No.", 403),
        Raw("Oops", 500),
        Raw("<html>"),
        Raw("[1]"),
        Raw({"data": [7, {"id": "stand-in", "max_model_len": "big", "context_length": -1}]}),
        Raw({"data": [{"id": "another", "max_model_len": 9}], "default_generation_settings": 3}),
        Raw("{", drop=True),
    ],
)
def test_else_it_is_a_guess_with_a_warning(junk):
    with ChatServer(routes={"/props": junk, "/v1/models": junk}) as server:
        found = info(server).unwrap()
    assert found.window == 128_000
    assert "--context-window" in found.warning


def test_silence_about_the_window_gives_the_guess_too():
    routes = {"/props": SILENCE, "/v1/models": SILENCE}
    for seconds in limits(0.2):
        with ChatServer(routes=routes) as server:
            found = info(server, timeout=seconds)
        if set(server.gets) == set(routes):
            break
    assert found.unwrap().window == 128_000
    assert "--context-window" in found.unwrap().warning


def test_ollama_always_warns():
    loaded = {"models": [{"name": "qwen:latest", "context_length": 4096}]}
    with ChatServer(routes={"/api/ps": Raw(loaded)}) as server:
        infos = [info(server, name).unwrap() for name in ("ollama/qwen", "ollama/gpt-4o")]
    assert [found.window for found in infos] == [4096, 128_000]
    assert all("silently cuts" in found.warning for found in infos)


@pytest.mark.parametrize(
    ("api", "model", "dollars"),
    [
        (ResponsesServer, "openai/gpt-4o", (1000 * 2.5 + 100 * 10 + 2000 * 1.25) / 1e6),
        (MessagesServer, "anthropic/claude-haiku-4-5", (1000 * 1 + 100 * 5 + 2000 * 0.1) / 1e6),
        (ChatServer, "compatible/home-made", None),
        (ChatServer, "ollama/gpt-4o", None),
    ],
)
def test_cost_comes_from_the_price_table_or_is_unknown(api, model, dollars):
    with api(in_turn(Reply(AssistantMessage("Hi."), Usage(1000, 100, 2000)))) as server:
        assert ask(server, model).unwrap().usage.cost == pytest.approx(dollars)


def test_a_cost_that_the_server_reports_wins():
    usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 1, "cost": 0.5}}
    with ChatServer(in_turn(Raw([chunk("stop", content="Hi."), usage]))) as server:
        assert ask(server, "openrouter/openai/gpt-4o").unwrap().usage.cost == 0.5
