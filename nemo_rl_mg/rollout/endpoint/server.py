"""The HTTP server. It runs in the driver, on the rollouts' event loop, and a request's key says whose episode it is."""

import asyncio
import json
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Self

from aiohttp import web

from nemo_rl_mg.config import schema
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.processes import allow_many_files
from nemo_rl_mg.rollout.endpoint import anthropic_messages, chat_completions, options, responses
from nemo_rl_mg.rollout.endpoint.errors import ApiError
from nemo_rl_mg.rollout.endpoint.events import Events
from nemo_rl_mg.rollout.endpoint.options import Json
from nemo_rl_mg.rollout.endpoint.session import Session

log = logging.getLogger(__name__)

ROUTES: dict[str, Callable[[Json, Session, str], Awaitable[Json | Events]]] = {
    "/chat/completions": chat_completions.serve,
    "/responses": responses.serve,
    "/messages": anthropic_messages.serve,
    "/messages/count_tokens": anthropic_messages.count_tokens,
}
# Not the model's own name, by which client libraries would guess at a provider or at what it can do.
MODEL = "policy"
WAITING_CONNECTIONS = 4096


class EndpointServer:
    """It takes its port at once, and begins to answer with the first episode."""

    model = MODEL

    def __init__(self, settings: schema.Endpoint, node_address: str = "127.0.0.1") -> None:
        """`node_address` is the one by which the cluster's other nodes know this one."""
        allow_many_files()
        host = node_address if settings.host == "node" else settings.host
        try:
            self._socket = socket.create_server((host, settings.port), backlog=WAITING_CONNECTIONS)
        except OSError as error:
            raise InputError(f"endpoint: can't listen on {host}:{settings.port}: {error}") from error
        address, port = self._socket.getsockname()
        self.is_on_loopback = address.startswith("127.")
        self.url = f"http://{node_address if address == '0.0.0.0' else address}:{port}"
        self._max_request_bytes = int(settings.max_request_mib * 2**20)
        self._sessions: dict[str, Session] = {}  # by key
        self._answering: asyncio.Task[None] | None = None
        self._has_told_of_sampling = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._socket.close()

    @asynccontextmanager
    async def serving(self, session: Session) -> AsyncIterator[str]:
        """Gives a key, which is live until the block ends."""
        if self._answering is None or self._answering.done():
            self._answering = asyncio.create_task(self._answer_until_cancelled())
        key = f"sk-{secrets.token_hex(24)}"
        self._sessions[key] = session
        try:
            yield key
        finally:
            del self._sessions[key]
            session.close()

    async def _answer_until_cancelled(self) -> None:
        application = web.Application(client_max_size=self._max_request_bytes)
        application.router.add_route("*", "/{path:.*}", self._handle)
        # A client that hangs up cancels its handler, and so takes its request out of the engine.
        runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(runner, self._socket.dup(), backlog=WAITING_CONNECTIONS).start()
            await asyncio.Future()
        finally:
            await runner.cleanup()

    async def _handle(self, request: web.Request) -> web.Response:
        # Anthropic's client adds /v1 to a base URL, and OpenAI's expects it there. So it may come twice, or not at all.
        path = request.path.removeprefix("/v1").removeprefix("/v1").rstrip("/")
        session = None
        try:
            session = self._session_of(request)
            reply = await self._reply(request, path, session)
        except ApiError as error:
            refusal = error
        except InputError as error:
            refusal = ApiError(str(error))
        except RecursionError:
            refusal = ApiError("The request is nested too deeply.")
        except Exception as error:  # as from a chat template, which can raise anything
            log.warning("The endpoint could not answer a request: %r", error)
            refusal = ApiError(f"The endpoint could not answer: {error!r}", status=500)
        else:
            if isinstance(reply, Events):
                return web.Response(body=reply.encode(), content_type="text/event-stream")
            return web.json_response(reply)

        if session:
            session.last_refusal = str(refusal)
        is_anthropic = path.startswith("/messages") or "anthropic-version" in request.headers
        body = refusal.for_anthropic() if is_anthropic else refusal.for_openai()
        return web.json_response(body, status=refusal.status, headers={"x-should-retry": "false"})

    def _session_of(self, request: web.Request) -> Session:
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        for key in (request.headers.get("x-api-key", ""), bearer):
            if key in self._sessions:
                return self._sessions[key]
        raise ApiError("The API key is not that of a running episode. Each has its own.", 401, "invalid_api_key")

    async def _reply(self, request: web.Request, path: str, session: Session) -> Json | Events:
        if request.method == "GET" and path == "/models":
            return {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "you"}]}
        if request.method != "POST" or path not in ROUTES:
            raise ApiError(f"The endpoint serves only POST to /v1{', /v1'.join(ROUTES)}.", 404)
        body = await self._read_body(request)
        self._session_of(request)  # again, since the episode may have ended meanwhile
        self._tell_of_sampling(body)
        return await ROUTES[path](body, session, MODEL)

    async def _read_body(self, request: web.Request) -> Json:
        message = f"A request may have at most {self._max_request_bytes:,} bytes (endpoint.max_request_mib)."
        too_large = ApiError(message, 413, "request_too_large")
        if (request.content_length or 0) > self._max_request_bytes:
            raise too_large
        try:
            body = json.loads(await request.read())
        except web.HTTPRequestEntityTooLarge:  # it gave no length
            raise too_large from None
        except ValueError as error:
            raise ApiError(f"The request is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise ApiError("The request must be a JSON object.")
        return body

    def _tell_of_sampling(self, body: Json) -> None:
        asked = [name for name in options.SAMPLING if body.get(name) is not None]
        if asked and not self._has_told_of_sampling:
            self._has_told_of_sampling = True
            log.info("An agent asks for its own %s. The recipe's sampling settings hold.", ", ".join(asked))
