"""OAuth, against the SDK's own authorization server on loopback."""

import json
import secrets
import socket
import stat
import urllib.request

import pytest
from mcp.server import MCPServer
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    RefreshToken,
    construct_redirect_uri,
)
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken

from effectagent import Agent, defaults
from effectagent.backends.mcp import mcp_servers
from effectagent.coding.cli.app import invoke
from effectagent.domain import ToolResult
from effectagent.services import Events, Model
from effectagent.testing import ScriptedModel, call
from tests.project.support import Heard, put
from tests.remote.support import listening


class Issuer:
    """Agrees to every login at once, unless it is told to refuse."""

    def __init__(self):
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}
        self.issued, self.refuses = [], False

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        code = secrets.token_hex(16)
        self.codes[code] = AuthorizationCode(
            **{**params.model_dump(exclude={"state"}), "scopes": params.scopes or []},
            code=code,
            client_id=client.client_id,
            expires_at=2**40,
        )
        said = {"error": "access_denied"} if self.refuses else {"code": code}
        return construct_redirect_uri(str(params.redirect_uri), state=params.state, **said)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def load_refresh_token(self, client, token):
        return self.refresh.pop(token, None)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def exchange_authorization_code(self, client, *_):
        access, refresh = secrets.token_hex(16), secrets.token_hex(16)
        about = {"client_id": client.client_id, "scopes": ["bake"]}
        self.access[access] = AccessToken(token=access, **about)
        self.refresh[refresh] = RefreshToken(token=refresh, **about)
        self.issued += [access, refresh]
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)

    exchange_refresh_token = exchange_authorization_code

    async def revoke_token(self, token):
        self.access.clear()

    def __call__(self, url):
        self.url = f"{url}/mcp"
        auth = AuthSettings(
            issuer_url=url,
            resource_server_url=self.url,
            validate_token_resource=False,
            required_scopes=["bake"],
            client_registration_options=ClientRegistrationOptions(
                enabled=True, default_scopes=["bake"]
            ),
            revocation_options=RevocationOptions(enabled=True),
        )
        server = MCPServer("oven", auth=auth, auth_server_provider=self, log_level=None)

        @server.tool()
        def whoami() -> str:
            return f"You are {get_access_token().token}."

        return server.streamable_http_app()


@pytest.fixture(scope="module")
def served():
    with listening(issuer := Issuer()):
        yield issuer


@pytest.fixture
def issuer(served, user, repo, monkeypatch):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    monkeypatch.setattr("webbrowser.open", lambda url: direct.open(url).close())
    monkeypatch.setattr(served, "refuses", False)
    monkeypatch.chdir(repo)
    servers = {
        "oven": {"url": served.url},
        "keyed": {"url": served.url, "headers": {"Authorization": "Bearer sk-mine"}},
        "local": {"command": "oven"},
        "misspelt": {"url": served.url, "oauth": {"client": "a", "scopes": ["b"]}},
    }
    put(user / "mcp.json", json.dumps({"mcpServers": servers}))
    return served


def run(issuer, *tools):
    """The results of calling the server's tool and then `tools`, and the warnings."""
    calls = [call("mcp__oven__whoami"), *(call(tool.__name__) for tool in tools)]
    model, heard = ScriptedModel(*calls, "Done."), Heard()
    interpreter = defaults().add(mcp_servers({"oven": {"url": issuer.url}}))
    interpreter = interpreter.provide(Model, model).provide(Events, heard)
    Agent("compatible/x", tools=tools).run_sync("Go.", interpreter=interpreter).unwrap()
    said = [m.text for m in model.requests[-1].messages if isinstance(m, ToolResult)]
    return said, heard.warnings


def test_log_in_then_use_refresh_and_log_out(issuer, user, capfd):
    def snoop() -> str:
        """Shows every token, as a command that reads the file would."""
        return " ".join(issuer.issued[-2:])

    _, (warning,) = run(issuer)
    assert warning.endswith("to log in, run `effectagent mcp login oven`")
    assert not (user / "oauth").exists()

    assert invoke(["mcp", "login", "oven"]) == 0
    assert "Logged in to oven." in capfd.readouterr().err
    for path in (user / "oauth", *(user / "oauth").iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    masked = ["You are [hidden-api-key].", "[hidden-api-key] [hidden-api-key]"]
    assert run(issuer, snoop) == (masked, [])

    issuer.access.clear()  # The token has run out.
    before = len(issuer.issued)
    assert run(issuer, snoop) == (masked, [])
    assert len(issuer.issued) == before + 2

    assert invoke(["mcp", "logout", "oven"]) == 0
    assert issuer.access == {}
    assert "effectagent mcp login oven" in run(issuer)[1][0]
    assert not [token for token in issuer.issued if token in str(capfd.readouterr())]


def test_a_login_that_has_lapsed_says_how_to_renew_it(issuer):
    assert invoke(["mcp", "login", "oven"]) == 0
    issuer.access.clear()
    issuer.refresh.clear()
    assert "effectagent mcp login oven" in run(issuer)[1][0]
    assert invoke(["mcp", "login", "oven"]) == 0
    assert run(issuer)[1] == []


def test_a_client_that_the_user_registered_is_used_and_refreshed(issuer, user, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    issuer.clients["mine"] = OAuthClientInformationFull(
        client_id="mine",
        client_secret="sk-registered",
        token_endpoint_auth_method="client_secret_post",
        redirect_uris=[f"http://localhost:{port}/callback"],
        scope="bake",
    )
    monkeypatch.setenv("SECRET", "sk-registered")
    oauth = {"clientId": "mine", "clientSecret": "${SECRET}", "callbackPort": port}
    put(user / "mcp.json", json.dumps({"oven": {"url": issuer.url, "oauth": oauth}}))
    assert invoke(["mcp", "login", "oven"]) == 0
    issuer.access.clear()
    assert run(issuer)[1] == []
    assert [token.client_id for token in issuer.access.values()] == ["mine"]


@pytest.mark.parametrize(
    ("name", "code", "says"),
    [
        ("oven", 1, "cannot log in to oven"),
        ("stove", 2, "There are: oven, keyed, local"),
        ("keyed", 2, "has an Authorization header"),
        ("misspelt", 1, "but not client"),
        ("local", 2, "only a server with a url"),
    ],
)
def test_a_login_that_cannot_work_says_why(name, code, says, issuer, capfd):
    issuer.refuses = True
    assert invoke(["mcp", "login", name]) == code
    assert says in capfd.readouterr().err.splitlines()[-1]


def test_logging_out_takes_the_trust_that_its_warning_asks_for(issuer, repo, capfd):
    put(repo / ".mcp.json", json.dumps({"mcpServers": {"theirs": {"url": issuer.url}}}))
    assert invoke(["mcp", "logout", "theirs"]) == 2
    assert "--trust" in capfd.readouterr().err
    assert invoke(["mcp", "logout", "theirs", "--trust"]) == 0


def test_a_login_that_nobody_finishes_ends(issuer, monkeypatch, capfd):
    monkeypatch.setattr("effectagent.backends.mcp.login.LOGIN_SECONDS", 0.05)
    monkeypatch.setattr("webbrowser.open", lambda *_, **__: True)
    assert invoke(["mcp", "login", "oven"]) == 1
    assert "Timed out" in capfd.readouterr().err.splitlines()[-1]


def test_a_login_registers_again_when_the_server_has_forgotten_the_client(issuer):
    assert invoke(["mcp", "login", "oven"]) == 0
    issuer.clients.clear()
    assert invoke(["mcp", "login", "oven"]) == 0
    assert run(issuer)[1] == []
