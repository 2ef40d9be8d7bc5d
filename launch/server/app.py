"""The routes, as an ASGI application."""

import pathlib
from collections.abc import Awaitable, Callable

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from gsat_jax.dialogue import ACTS
from gsat_jax.errors import InputError
from gsat_jax.evaluation.pages import render_page
from gsat_jax.schema import Schema
from gsat_jax.tracker import Tracker
from launch.server.handlers import RequestHandlers
from launch.server.openapi import build_openapi_document
from launch.server.scheduler import Scheduler

MAX_BODY_BYTES = 8 * 2**20
_JSON_MEDIA_TYPE = "application/json"

_Endpoint = Callable[[Request], Awaitable[Response]]


def make_app(tracker: Tracker) -> Starlette:
    """Returns the asyncio application that serves `tracker`. Call `tracker.warm_up()` first."""
    scheduler = Scheduler(RequestHandlers(tracker))
    if tracker.schema:
        schema_endpoint = _make_static_endpoint(tracker.schema.to_json().encode())
    else:
        error_body = msgspec.json.encode({"error": "this baseline is served without a schema."})
        schema_endpoint = _make_static_endpoint(error_body, status=404)
    return Starlette(
        routes=[
            Route("/v1/update", _make_post_endpoint(scheduler.run_update), methods=["POST"], name="update"),
            Route("/v1/track", _make_post_endpoint(scheduler.run_batch), methods=["POST"], name="track"),
            Route("/v1/schema", schema_endpoint),
            Route("/healthz", _make_static_endpoint(msgspec.json.encode({"status": "ready"}))),
            Route("/openapi.json", _make_static_endpoint(msgspec.json.encode(build_openapi_document(tracker.schema)))),
            Route("/", _make_static_endpoint(_render_page(tracker.schema).encode(), media_type="text/html")),
        ],
        exception_handlers=dict.fromkeys((InputError, HTTPException, ClientDisconnect), _handle_error),
    )


def _make_post_endpoint(run_handler: Callable[[Request, bytes], Awaitable[bytes]]) -> _Endpoint:
    async def handle_request(request: Request) -> Response:
        return Response(await run_handler(request, await _read_body(request)), media_type=_JSON_MEDIA_TYPE)

    return handle_request


def _make_static_endpoint(body: bytes, status: int = 200, media_type: str = _JSON_MEDIA_TYPE) -> _Endpoint:
    """Builds a `Response` per request, because middleware mutates the headers of the one that it sends."""

    async def handle_request(_: Request) -> Response:
        return Response(body, status, media_type=media_type)

    return handle_request


def _render_page(schema: Schema | None) -> str:
    slots, requestable, domains = (list(schema.slots), schema.request_names, schema.domains) if schema else ((), (), ())
    template_path = pathlib.Path(__file__).with_name("converse.html")
    return render_page(template_path, slots=slots, requestable=requestable, domains=domains, acts=ACTS)


async def _read_body(request: Request) -> bytes:
    """Enforces `MAX_BODY_BYTES` with a JSON error. Starlette's `max_body_size` responds in plain text."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes. Send it in parts.")
    return bytes(body)


async def _handle_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return JSONResponse({"error": str(error)}, 400)
    messages = {
        404: "there is no such route. /openapi.json lists the routes.",
        405: f"the method {request.method} is not allowed. Use {(error.headers or {}).get('Allow')}.",
    }
    return JSONResponse({"error": messages.get(error.status_code, error.detail)}, error.status_code, error.headers)
