"""Uvicorn's HTTP/1.1 protocol, with the timeouts and size limits that it lacks."""

import asyncio
from collections.abc import Sized
from typing import Any

import msgspec
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

MAX_HEADER_BYTES = 64 * 2**10
"""The limit for a request line with its headers, and for the trailers of a chunked body."""
_CLIENT_TIMEOUT_SECONDS = 30.0
_MIN_BODY_BYTES_PER_SECOND = 1024
_CHECKS_PER_TIMEOUT = 30


class _PipelineFlowControl(FlowControl):
    """Keeps reading paused while pipelined requests are queued, which bounds the queue."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class TimeoutProtocol(HttpToolsProtocol):
    """Closes a connection whose client stalls while it sends a request or reads a response.

    The time that the application takes to compute a response does not count towards the timeout.
    """

    _client_deadline: float

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlowControl(transport, self.pipeline)
        self._active_cycle: RequestResponseCycle | None = None  # `self.cycle` is the last one parsed
        self._header_byte_count = 0
        self._unsent_byte_count = 0
        self._reset_timeout()
        self._schedule_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._check_timer.cancel()
        if self._active_cycle is not None:
            self._active_cycle.disconnected = True
            self._active_cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        """Counts the bytes since the parser's last event, because it buffers an incomplete header without limit."""
        while data and not self.transport.is_closing():
            allowed_byte_count = MAX_HEADER_BYTES - self._header_byte_count
            chunk, data = data[:allowed_byte_count], data[allowed_byte_count:]
            self._header_byte_count += len(chunk)
            super().data_received(chunk)
            if self._header_byte_count >= MAX_HEADER_BYTES:
                self._close_with_error(431, f"the request headers exceed the limit of {MAX_HEADER_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._header_byte_count = 0
        self._reset_timeout()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_byte_count = 0
        extended_deadline = self._client_deadline + len(body) / _MIN_BODY_BYTES_PER_SECOND
        self._client_deadline = min(extended_deadline, self.loop.time() + _CLIENT_TIMEOUT_SECONDS)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_byte_count = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._reset_timeout()
        super().on_response_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._active_cycle = cycle
        self.flow.resume_reading()  # takes effect if `cycle` was the last request in the pipeline
        super()._start_asgi_task(cycle, app)

    def _reset_timeout(self) -> None:
        self._client_deadline = self.loop.time() + _CLIENT_TIMEOUT_SECONDS

    def _schedule_check(self) -> None:
        self._check_timer = self.loop.call_later(_CLIENT_TIMEOUT_SECONDS / _CHECKS_PER_TIMEOUT, self._check_timeout)

    def _check_timeout(self) -> None:
        """Polls, because the transport has no callback for a partial write."""
        self._schedule_check()
        cycle, unsent_byte_count = self._active_cycle, self.transport.get_write_buffer_size()
        is_computing = cycle is not None and not cycle.more_body and not cycle.response_complete
        if unsent_byte_count != self._unsent_byte_count or (is_computing and not unsent_byte_count):
            self._unsent_byte_count = unsent_byte_count
            self._reset_timeout()
        elif self.loop.time() >= self._client_deadline:
            if unsent_byte_count:
                self.transport.abort()  # `close` would wait for the client to read the buffer
            else:
                self._close_with_error(408, f"the request stalled; the timeout is {_CLIENT_TIMEOUT_SECONDS:g} s.")

    def _close_with_error(self, status: int, message: str) -> None:
        """Omits the error if the client would take it for the response to a different request."""
        cycle = self._active_cycle
        if cycle is None or cycle.response_complete:
            has_unanswered_request = self._header_byte_count > 0
        else:
            has_unanswered_request = cycle.more_body and not cycle.response_started
        if has_unanswered_request and not self.transport.is_closing():
            body = msgspec.json.encode({"error": message})
            headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[status] + headers + body)
        self.transport.close()
