"""This module logs in to a remote server with the official SDK's OAuth, which is imported on demand."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import httpx2
import msgspec

from ferrule.core.errors import SetupError, require_extra
from ferrule.core.masking import secret
from ferrule.core.names import suggest
from ferrule.core.upstream import LOGIN_PATH
from ferrule.mcp.client import caller_logins
from ferrule.mcp.client.errors import LoginRequired, Unauthorized, Unreachable
from ferrule.mcp.client.network import http_client
from ferrule.system.disk import user_folder

if TYPE_CHECKING:
    from mcp.client.oauth import Challenge, OAuthSteps, ServerSettings, UserAuth


class Settings(msgspec.Struct):
    """Settings holds the keys of a server's `oauth` table."""

    grant: Literal["browser", "client_credentials"] = "browser"
    issuer: str | None = None
    client_id: str | None = None
    client_secret: str | None = None
    scopes: list[str] | str | None = None
    redirect_uri: str | None = None
    resource: str | None = None
    client_metadata_url: str | None = None


class Login:
    """A Login holds one user's OAuth tokens for a server. With `oauth=None`, a 401 starts the login.

    Args:
        user: The id of a caller. None is the person at this machine, who logs in with its browser.
    """

    def __init__(self, url: str, oauth: Mapping[str, Any] | bool | None, user: str | None = None) -> None:
        self.auth: UserAuth | None = None
        self.in_browser = False
        self.client_secrets: list[str] = []
        self._url = url
        self._user = user
        self._settings = Settings()
        self._challenge: Challenge | None = None
        self._on_demand = oauth is None
        if oauth is True:
            self._set_up(Settings())
        elif oauth is not None and oauth is not False:
            self._set_up(_read_settings(oauth))

    async def send(self, client: httpx2.AsyncClient, request: httpx2.Request) -> httpx2.Response:
        if self.auth is None:
            response = await client.send(request, stream=True)
            if response.status_code != 401 or not self._on_demand:
                return response
            await response.aclose()
            try:
                self._set_up(Settings())
            except SetupError as error:
                raise Unauthorized(f"wants a token in a header, or an OAuth login. {error}") from None
        return await self._send_with_token(client, request)

    async def begin(self, public_url: str | None) -> str:
        """Begin a caller's login, and return the link for their browser. Raises `ToolError`."""
        from mcp.client.oauth import OAuthError

        redirect_uri = self._settings.redirect_uri or ""
        if LOGIN_PATH not in redirect_uri:  # Any other redirect URI is meant for a login at this machine.
            if public_url is None:
                raise Unauthorized(
                    "wants each caller to log in, but Ferrule does not know its own address. Its operator "
                    f"can set oauth.redirect_uri to https://HOST{LOGIN_PATH}callback, or set shared = true."
                )
            redirect_uri = f"{public_url}{LOGIN_PATH}{{issuer_hash}}/callback"
        try:
            request = await self._user_auth().start_authorization(
                self._challenge, session_id=self._user, redirect_uri=redirect_uri
            )
        except OAuthError as error:
            raise Unauthorized(f"wants a login, which cannot begin: {error}") from None
        await caller_logins.expect_browser(request.url)
        return request.url

    async def finish(self, code: str) -> None:
        """Complete a caller's login with the code that their browser showed. Raises `ToolError`."""
        from mcp.client.oauth import OAuthError

        callback_url = await caller_logins.callback_for(code)
        if callback_url is None:
            raise Unauthorized("has no login with that code. It is mistyped, or over 10 minutes old.")
        try:
            await self._user_auth().finish_authorization(callback_url, session_id=self._user)
        except OAuthError as error:
            raise Unauthorized(f"did not complete the login: {error}") from None

    def _user_auth(self) -> "UserAuth":
        return self.auth or self._set_up(self._settings)

    async def _send_with_token(self, client: httpx2.AsyncClient, request: httpx2.Request) -> httpx2.Response:
        from mcp.client.oauth import AuthorizationRequiredError, OAuthError, OAuthUnavailableError

        request.extensions["mcp.server_url"] = self._url  # The old SSE transport posts to a different path.
        if request.headers.get("mcp-method") == "subscriptions/listen":
            # A background request must not open a browser.
            request.extensions["mcp.message_kind"] = "background"
        try:
            return await client.send(request, stream=True, auth=self.auth)
        except OAuthError as error:
            if self._user is not None and isinstance(error, AuthorizationRequiredError):
                self._challenge = error.challenge
                raise LoginRequired("wants each caller to log in.") from None
            message = f"wants a login, and OAuth failed: {str(error).removesuffix('.')}."
            if self._on_demand:
                message += " If it takes a token, pass --header 'Authorization: Bearer ...'."
            if isinstance(error, OAuthUnavailableError):
                raise Unreachable(message) from None
            raise Unauthorized(message) from None
        finally:
            # Callers come and go, so their tokens are masked per connection and not process-wide.
            if self._user is None:
                secret(request.headers.get("authorization", "").removeprefix("Bearer "))

    def _set_up(self, settings: Settings) -> "UserAuth":
        require_extra("oauth", "mcp")
        from mcp.client.oauth import FileOAuthStore, OAuthApp

        self.client_secrets = [settings.client_secret or ""]
        self._settings = settings
        try:
            if self._user is None:
                # The store makes its folder and its file readable by their owner alone.
                store = FileOAuthStore(user_folder("data") / "oauth", encryption_key=None)
            else:
                store = caller_logins.callers_store()
            app = OAuthApp(
                "Ferrule",
                store=store,
                authorization_handler=self._ask_in_browser if self._user is None else None,
                client_metadata_url=settings.client_metadata_url,
                server_settings={self._url: _sdk_settings(settings)},
                steps=_steps_for(settings),
                http_client_factory=http_client,
            )
            self.auth = app.auth(self._url, user_id="local" if self._user is None else f"caller:{self._user}")
        except ValueError as error:
            raise SetupError(f"oauth: {error}") from None
        return self.auth

    async def _ask_in_browser(self, auth: "UserAuth", challenge: "Challenge | None") -> None:
        from mcp.client.oauth import authorize_in_browser

        self.in_browser = True
        try:
            await authorize_in_browser(auth, challenge)
        finally:
            self.in_browser = False


def _read_settings(given: Mapping[str, Any]) -> Settings:
    known = Settings.__struct_fields__
    try:
        settings = msgspec.convert(given, Settings)
    except msgspec.ValidationError as error:
        raise SetupError(f"oauth: {error}") from None
    for key in given:
        if key not in known:
            raise SetupError(f"oauth: unknown key {key!r}.{suggest(key, known)}")
    if settings.grant == "client_credentials" and not settings.client_secret:
        raise SetupError("oauth: client credentials need client_id, client_secret and issuer.")
    if settings.client_secret and not settings.client_id:
        raise SetupError("oauth: client_secret needs client_id.")
    if settings.client_secret and not settings.issuer:
        # If the server named the issuer, it could choose who gets the client's credentials.
        raise SetupError(
            "oauth: client_secret needs issuer, the URL of the service at which you registered the client, "
            "such as https://accounts.google.com. The secret is sent only there. The server names its issuer "
            "under `authorization_servers` in its /.well-known/oauth-protected-resource."
        )
    secret(settings.client_secret or "")
    return settings


def _sdk_settings(settings: Settings) -> "ServerSettings":
    from mcp.client.oauth import RegisteredClient, ServerSettings, client_credentials

    is_unattended = settings.grant == "client_credentials"
    scopes = settings.scopes.split() if isinstance(settings.scopes, str) else settings.scopes
    if is_unattended and scopes is None:
        scopes = []  # With None, the SDK would ask for the scopes that the server suggests.
    client = None
    if settings.client_id and settings.issuer:
        client = RegisteredClient(
            issuer=settings.issuer, client_id=settings.client_id, client_secret=settings.client_secret
        )
    return ServerSettings(
        client=client,
        issuer=settings.issuer,
        grant=client_credentials if is_unattended else None,
        scopes=scopes,
        redirect_uri=settings.redirect_uri,
        resource=settings.resource,
        allow_fixed_redirect_uri=settings.redirect_uri is not None,
    )


def _steps_for(settings: Settings) -> "OAuthSteps | None":
    """Return the OAuth steps for a client that has an id but no issuer, or None for any other.

    Hosts configure a client by its id alone. It has no secret to leak, so any issuer may be given the id.
    """
    from mcp.client.oauth import Discovery, OAuthSteps, RegisteredClient, StepContext

    if not settings.client_id or settings.issuer:
        return None
    client_id = settings.client_id

    class PublicClientSteps(OAuthSteps):
        async def get_client(
            self, ctx: StepContext, discovery: Discovery, scopes: Sequence[str], /
        ) -> RegisteredClient:
            return RegisteredClient(issuer=discovery.authorization_server.issuer, client_id=client_id)

    return PublicClientSteps()
