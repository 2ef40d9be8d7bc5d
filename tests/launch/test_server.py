"""Tests of the HTTP service: the ASGI application in process, and `launch.serve` as a subprocess."""

import contextlib
import http.client
import json
import re
import select
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import jax
import psutil
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Mount
from starlette.testclient import TestClient

from gsat_jax import Act, State, Tracker
from launch.server.app import MAX_BODY_BYTES, make_app
from launch.server.handlers import MAX_BATCH_SIZE
from launch.server.protocol import MAX_HEADER_BYTES
from launch.server.scheduler import MAX_ACTIVE_BATCHES, SMALL_TURN_THREAD_COUNT

TIMEOUT_SECONDS = 30
REQUEST_ACTS = [{"act": "request", "slot": "area"}]


@pytest.fixture(scope="module")
def tracker(toy_run):
    return Tracker.load(toy_run / "model")


@pytest.fixture(scope="module")
def client(tracker):
    with TestClient(make_app(tracker)) as client:
        yield client


def test_any_replica_returns_the_state_from_tracker_update(client, tracker):
    first = client.post("/v1/update", json={"user": "i like thai", "previous": None}).json()
    replica = TestClient(make_app(tracker))
    second = replica.post("/v1/update", json={"user": "any", "system_acts": REQUEST_ACTS, "previous": first}).json()
    expected = tracker.update(tracker.update(State(), "i like thai"), "any", system_acts=[Act("request", "area")])
    assert State.from_json(second) == expected and second["values"] == {"food": "thai", "area": "dontcare"}


def test_typed_values_and_lists_pass_through_update_track_and_predict(launch, typed_schema, tmp_path):
    client = TestClient(make_app(Tracker.load("rule", typed_schema)))
    informs = {"date": "tomorrow", "guests": "seven", "toppings": "olives"}
    acts = [{"act": "inform", "slot": slot, "value": value} for slot, value in informs.items()]
    turn = {"user": "olives tomorrow for seven", "user_acts": acts, "now": "2027-03-15T10:20"}
    first = client.post("/v1/update", json=turn | {"previous": {"format": 1, "values": {"guests": "2"}}}).json()
    assert first["values"] == {"guests": "2", "date": "2027-03-16", "toppings": ["olives"]}
    assert [change["span"] for change in first["changes"]] == [[7, 15], [0, 6]]
    assert (first["format"], first["unmatched"]) == (2, {"guests": "seven"})
    second = client.post("/v1/update", json={"user": "", "now": turn["now"], "previous": first}).json()
    assert second == first | {"changes": [], "unmatched": {}}

    [tracked] = client.post("/v1/track", json={"dialogues": [{"id": "d", "turns": [turn]}]}).json()["dialogues"]
    assert (tracked["turns"][0]["changes"], tracked["turns"][0]["unmatched"]) == (first["changes"], first["unmatched"])
    (input_path := tmp_path / "in.jsonl").write_text(json.dumps({"id": "d", "turns": [turn]}))
    assert json.loads(launch("predict", "--model=rule", f"--schema={typed_schema}", f"--input={input_path}")) == tracked

    assert client.get("/v1/schema").json()["slots"] == json.loads(typed_schema.read_text())["slots"]
    assert "now" in client.get("/openapi.json").json()["components"]["schemas"]["Update"]["properties"]
    for route, body in {"update": {"user": ""}, "track": {"dialogues": [{"turns": [{"user": ""}]}]}}.items():
        response = client.post(f"/v1/{route}", json=body)
        assert response.status_code == 400 and "now" in response.json()["error"]


def test_large_body_with_byte_order_mark_returns_the_same_state(client):
    body = b'{"user": "i like thai", "system": null}'
    short, long = (client.post("/v1/update", content=text) for text in (body, b"\xef\xbb\xbf" + body + b" " * 9999))
    assert short.json() == long.json() and long.json()["values"] == {"food": "thai"}


def test_batch_response_matches_predict_output(client, launch, toy_run, toy_data):
    lines = (toy_data / "test.jsonl").read_text().splitlines()
    served = client.post("/v1/track", json={"dialogues": list(map(json.loads, lines))}).json()["dialogues"]
    printed = launch("predict", f"--model={toy_run}/model", f"--input={toy_data}/test.jsonl").splitlines()
    for actual, expected in zip(served, map(json.loads, printed), strict=True):
        for turn in expected["turns"]:
            turn["scores"] = {slot: pytest.approx(scores, abs=1e-4) for slot, scores in turn["scores"].items()}
            for change in turn["changes"]:
                change["score"] = pytest.approx(change["score"], abs=1e-4)
        assert actual == expected
    assert client.post("/v1/track", json={"dialogues": []}).json() == {"dialogues": []}


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("update", b"", "not JSON"),
        ("update", b'{"user": "\xff"}', "not JSON"),
        ("update", b"[" * 9999, "not JSON"),
        ("update", ["thai"], "a JSON object"),
        ("update", {}, '"user"'),
        ("update", {"usr": "thai"}, 'Did you mean "user"'),
        ("update", {"user": "thai", "previos": {}}, "previos"),
        ("update", {"user": "thai", "state": {}}, '"previous"'),
        ("update", {"user": "x" * 10_001}, "limit"),
        ("update", {"user": "", "candidates": {"fod": ["thai"]}}, 'Did you mean "food"'),
        ("update", {"user": "", "previous": {"food": "thai"}}, "format"),
        ("update", {"user": "", "previous": {"format": 1, "values": {"fod": "x"}}}, 'Did you mean "food"'),
        ("update", {"user": "", "previous": {"format": 1, "ages": {"food": 2**62}}}, "ages"),
        ("track", {"dialogs": []}, 'Did you mean "dialogues"'),
        ("track", {"dialogues": [{"turns": []}, {"turns": [{"user": ""}, {}]}]}, "dialogues[1], turn 2"),
        ("track", {"dialogues": [7]}, "dialogues[0]"),
        ("track", {"dialogues": [{"turns": [{}] * (MAX_BATCH_SIZE + 1)}]}, "Send it in parts"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_request_returns_400_with_cause(client, route, body, cause):
    response = client.post(f"/v1/{route}", content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == 400 and cause in response.json()["error"]


def test_http_errors_include_cause(client):
    large = client.post("/v1/track", content=(b" " * (MAX_BODY_BYTES // 2) for _ in range(3)))
    responses = [large, client.get("/v1/update"), client.get("/v2")]
    for response, status, cause in zip(responses, (413, 405, 404), ("limit", "Use POST", "openapi"), strict=True):
        assert response.status_code == status and cause in response.json()["error"]


def test_schema_route_returns_model_schema_or_404(client, toy_run):
    assert client.get("/v1/schema").json() == json.loads((toy_run / "model/schema.json").read_text())
    baseline = TestClient(make_app(Tracker.load("rule")))
    assert [baseline.get(path).status_code for path in ("/v1/schema", "/")] == [404, 200]


def test_openapi_document_matches_routes_and_response_fields(client):
    document = client.get("/openapi.json").json()
    assert {*document["paths"], "/", "/openapi.json"} == {route.path for route in client.app.routes}
    batch = client.post("/v1/track", json={"dialogues": [{"turns": [{"user": "i like thai"}]}]}).json()
    responses = {
        "SavedState": client.post("/v1/update", json={"user": "i like thai"}).json(),
        "TrackedBatch": batch,
        "TrackedDialogue": batch["dialogues"][0],
        "TrackedTurn": batch["dialogues"][0]["turns"][0],
        "Health": client.get("/healthz").json(),
        "Error": client.post("/v1/update").json(),
    }
    for name, response in responses.items():
        assert response.keys() == document["components"]["schemas"][name]["properties"].keys()


@pytest.mark.parametrize(
    ("route", "template"),
    [
        ("update", '{"user": "X"}'),
        ("update", '{"user": "", "X": ""}'),
        ("update", '{"user": "", "system": "X"}'),
        ("update", '{"asr": [{"text": "X"}]}'),
        ("update", '{"user": "", "system_acts": [{"act": "X", "slot": "X", "value": "X"}]}'),
        ("update", '{"user": "", "candidates": {"food": ["X"]}}'),
        ("update", '{"user": "", "domains": ["X"]}'),
        ("update", '{"user": "", "previous": {"format": 1, "values": {"food": "X"}}}'),
        ("update", r'{"user": "", "previous": "{\"format\": 1, \"values\": {\"food\": \"\X\"}}"}'),
        ("update", '{"user": "a:b", "user": "", "X": 1, "X": 2}'),
        ("track", '{"dialogues": [{"id": "X", "turns": []}]}'),
        ("track", '{"dialogues": [{"turns": [{"user": "", "state": {"food": "X"}}]}]}'),
    ],
)
def test_lone_surrogate_returns_400(client, route, template):
    for surrogate in (rb"\ud800", rb"\udc00", b"\xed\xa0\x80"):
        response = client.post(f"/v1/{route}", content=template.encode().replace(b"X", surrogate))
        assert response.status_code == 400 and response.json()["error"]


@pytest.mark.parametrize("path", ["/v1/schema", "/healthz", "/openapi.json", "/", "/missing"])
@pytest.mark.parametrize("has_schema", [True, False])
def test_middleware_does_not_corrupt_later_responses(path, has_schema):
    app = make_app(Tracker.load("rule", {"slots": {"food": {}}} if has_schema else None))
    expected = TestClient(app).get(path).content
    client = TestClient(Starlette(routes=[Mount("/", app)], middleware=[Middleware(GZipMiddleware, minimum_size=1)]))
    for encoding in ("gzip", "gzip", "identity"):
        response = client.get(path, headers={"Accept-Encoding": encoding})
        assert response.content == expected and response.headers.get("Content-Encoding", "identity") == encoding


class BlockingPredictor:
    """Blocks until `release` is set on a turn that starts with "block"."""

    def __init__(self):
        self.started, self.release = threading.Semaphore(0), threading.Event()

    def step(self, state, turn):
        if turn.user.startswith("block"):
            self.started.release()
            assert self.release.wait(TIMEOUT_SECONDS)
        return state


@pytest.mark.parametrize(
    ("route", "body", "thread_count"),
    [
        ("update", {"user": "block"}, SMALL_TURN_THREAD_COUNT - 1),
        ("update", {"user": "block " * 1000}, 2),
        ("track", {"dialogues": [{"turns": [{"user": "block"}]}]}, 1),
    ],
    ids=["small_turn", "large_turn", "batch"],
)
def test_expensive_requests_block_neither_health_check_nor_small_turns(route, body, thread_count):
    predictor = BlockingPredictor()
    with TestClient(make_app(Tracker(predictor, None))) as client, ThreadPoolExecutor(thread_count) as pool:
        futures = [pool.submit(client.post, f"/v1/{route}", json=body) for _ in range(thread_count)]
        assert all(predictor.started.acquire(timeout=TIMEOUT_SECONDS) for _ in futures)
        assert client.get("/healthz").is_success and client.post("/v1/update", json={"user": "thai"}).is_success
        assert not any(future.done() for future in futures)
        predictor.release.set()
        assert all(future.result().is_success for future in futures)


def test_missing_extra_error_includes_install_command(launch, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install ".[serve]"' in launch("serve", "--model=rule", status=2)


@pytest.mark.slow
def test_no_request_compiles_after_warm_up(client, tracker):
    compile_events = []

    def record_event(event, *_, **__):
        compile_events.extend([event] * ("/compile/" in event))

    tracker.warm_up()
    jax.monitoring.register_event_duration_secs_listener(record_event)
    turns = [{"user": "!" * 10**power, "system_acts": REQUEST_ACTS * 5**power} for power in range(5)]
    turns.append({"asr": [{"text": "thai " * word_count, "score": 0.01} for word_count in range(100)]})
    assert all(client.post("/v1/update", json=turn).is_success for turn in turns)
    assert client.post("/v1/track", json={"dialogues": [{"turns": turns}] * 3}).is_success
    assert not compile_events
    jax.jit(lambda x: x + 1)(1)  # verifies that the listener records compilations
    jax.monitoring.unregister_event_duration_listener(record_event)
    assert compile_events


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_server_listens_on_loopback_and_completes_request_during_shutdown(start_server_process, signal_number):
    with start_server_process("--model=rule") as (process, url):
        address = httpx2.URL(url)
        assert address.host == "127.0.0.1" and httpx2.get(f"{url}/healthz", trust_env=False).is_success
        with socket.create_connection((address.host, address.port), timeout=TIMEOUT_SECONDS) as connection:
            connection.sendall(b"POST /v1/update HTTP/1.1\r\nHost: localhost\r\n")
            connection.sendall(b"Expect: 100-continue\r\nContent-Length: 12\r\n\r\n")
            assert b"100 Continue" in connection.recv(999)
            process.send_signal(signal_number)
            connection.sendall(b'{"user": ""}')
            assert b"200 OK" in connection.recv(999)
        assert process.wait(TIMEOUT_SECONDS) == 0 and "Traceback" not in process.stderr.read()


@pytest.mark.slow
def test_port_in_use_is_reported_as_input_error(start_server_process):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = start_server_process("--model=rule", f"--port={listener.getsockname()[1]}")
        with pytest.raises(AssertionError, match=r"error: cannot listen .* Change --host or --port"), server:
            pass


# `launch.serve` with timeouts from the command line, and a predictor whose cost the turn's text selects.
SERVER_SCRIPT = """
import sys, time
from gsat_jax import State
from gsat_jax.models import baselines
from launch import serve
from launch.common import command
from launch.server import protocol

def step(self, state, turn):
    if turn.user.startswith("sleep"):
        print("step", flush=True)
        time.sleep(float(turn.user.split()[1]))
    return State({"food": "x" * 10_000}) if turn.user == "large" else state

baselines.RulePredictor.step = step
serve._SHUTDOWN_TIMEOUT_SECONDS = 1
protocol._CLIENT_TIMEOUT_SECONDS = float(sys.argv.pop(1))
command.run_command(serve.main, serve.OPTIONS, "")
"""
HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
CHUNKED_HEADERS = b"POST /v1/update HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"


@contextlib.contextmanager
def start_server(start_server_process, client_timeout):
    """Yields the process and a function that connects and sends bytes. A logged traceback fails the test."""
    entry_point = ("-c", SERVER_SCRIPT, str(client_timeout))
    with (
        start_server_process("--model=rule", entry_point=entry_point) as (process, url),
        contextlib.ExitStack() as stack,
    ):

        def send_bytes(data):
            address = ("127.0.0.1", httpx2.URL(url).port)
            connection = stack.enter_context(socket.create_connection(address, TIMEOUT_SECONDS))
            with contextlib.suppress(ConnectionError):  # the server may reject a request before its end
                connection.sendall(data)
            return connection

        yield process, send_bytes
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 0 and "Traceback" not in process.stderr.read()


@pytest.fixture(scope="module")
def server(start_server_process):
    with start_server(start_server_process, client_timeout=1) as server:
        yield server


def encode_request(route, body):
    content = json.dumps(body).encode()
    return f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content


def encode_batch_request(text, turn_count):
    return encode_request("track", {"dialogues": [{"turns": [{"user": text}] * turn_count}]})


def read_response(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


def read_until_closed(connection):
    received = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(2**16):
            received += chunk
    return received


def wait_until_closed_by_server(process, connection):
    """Does not read from `connection`."""
    deadline, address = time.monotonic() + TIMEOUT_SECONDS, connection.getsockname()
    while any(entry.raddr == address for entry in psutil.Process(process.pid).net_connections()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "expected_statuses"),
    [
        (b"", []),
        (HEALTH_REQUEST[:-2], [b"408"]),
        (encode_request("update", {"user": ""})[:-1], [b"408"]),
        (CHUNKED_HEADERS + b"1\r\n{\r\n", [b"408"]),
        (encode_request("missing", {"user": ""})[:-1], [b"404"]),
        (HEALTH_REQUEST, [b"200"]),
        (HEALTH_REQUEST + encode_request("update", {"user": ""})[:-1], [b"200", b"408"]),
    ],
    ids=["no_request", "headers", "body", "chunked_body", "unread_body", "keep_alive", "pipelined_body"],
)
def test_stalled_connection_is_closed(server, data, expected_statuses):
    _, send_bytes = server
    assert re.findall(rb"HTTP/1.1 (\d+)", read_until_closed(send_bytes(data))) == expected_statuses


@pytest.mark.slow
@pytest.mark.parametrize("prefix", [HEALTH_REQUEST[:-2] + b"X-Padding: ", CHUNKED_HEADERS + b"fffff\r\n"])
def test_request_below_minimum_rate_times_out(server, prefix):
    _, send_bytes = server
    connection, deadline = send_bytes(prefix), time.monotonic() + TIMEOUT_SECONDS
    while not select.select([connection], [], [], 0.05)[0]:
        assert time.monotonic() < deadline
        connection.sendall(b" ")
    status, body = read_response(connection)
    assert status == 408 and "timeout" in body["error"]


@pytest.mark.slow
def test_slow_upload_and_slow_computation_do_not_time_out(server):
    _, send_bytes = server
    connection = send_bytes(CHUNKED_HEADERS)
    for chunk in [b" " * 2048] * 20 + [b'{"user": "sleep 2"}', b""]:
        connection.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        time.sleep(0.1)
    assert read_response(connection)[0] == 200


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [encode_batch_request("large", 3000), encode_request("update", {"user": "large"}) * 3000],
    ids=["large_response", "pipelined_responses"],
)
def test_client_that_never_reads_is_disconnected(server, data):
    process, send_bytes = server
    connection = send_bytes(data)
    assert connection.recv(12) == b"HTTP/1.1 200"
    wait_until_closed_by_server(process, connection)
    assert len(read_until_closed(connection)) < 3000 * 10_000


@pytest.mark.slow
def test_slow_reader_receives_the_whole_response(server):
    _, send_bytes = server
    with http.client.HTTPResponse(send_bytes(encode_batch_request("large", 3000))) as response:
        response.begin()
        body = bytearray()
        while chunk := response.read(2**20):
            body += chunk
            time.sleep(0.1)
    assert len(json.loads(body)["dialogues"][0]["turns"]) == 3000


@pytest.mark.slow
def test_pipelined_requests_all_get_responses(server):
    _, send_bytes = server
    data = (HEALTH_REQUEST + encode_request("update", {"user": ""})) * 1000
    assert len(data) > MAX_HEADER_BYTES and read_until_closed(send_bytes(data)).count(b"200 OK") == 2000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefix", "byte_count", "expected_status"),
    [
        (HEALTH_REQUEST[:-2] + b"X-Padding: ", MAX_HEADER_BYTES, 200),
        (HEALTH_REQUEST[:-2] + b"X-Padding: ", MAX_HEADER_BYTES + 1, 431),
        (HEALTH_REQUEST[:-2] + b"X-Padding: ", 32 * 2**20, 431),
        (b"GET /", 2**20, 431),
        (CHUNKED_HEADERS + b"0\r\nX-Trailer: ", 2**20, 431),
    ],
    ids=["at_limit", "over_limit", "32_mib", "url", "trailer"],
)
def test_header_size_is_limited(server, prefix, byte_count, expected_status):
    _, send_bytes = server
    assert read_response(send_bytes(prefix.ljust(byte_count - 4, b"x") + b"\r\n\r\n"))[0] == expected_status


@pytest.mark.slow
def test_batches_share_the_server_and_are_cancelled_on_disconnect(start_server_process):
    long_request, short_request = encode_batch_request("sleep 0.1", MAX_BATCH_SIZE), encode_batch_request("thai", 1)
    with start_server(start_server_process, client_timeout=600) as (process, send_bytes):
        connections = [send_bytes(long_request) for _ in range(3)]
        assert process.stdout.readline() == "step\n"
        assert read_response(send_bytes(short_request))[0] == 200
        connections += [send_bytes(long_request) for _ in range(MAX_ACTIVE_BATCHES)]
        assert read_response(send_bytes(HEALTH_REQUEST))[0] == 200
        for connection in connections:
            connection.close()
        assert read_response(send_bytes(short_request))[0] == 200  # needs a permit that a cancelled batch released


@pytest.mark.slow
def test_shutdown_does_not_wait_for_work_beyond_its_timeout(start_server_process):
    with start_server(start_server_process, client_timeout=600) as (process, send_bytes):
        assert send_bytes(encode_batch_request("large", 3000)).recv(12) == b"HTTP/1.1 200"
        connections = [send_bytes(CHUNKED_HEADERS)]
        for data in (encode_request("update", {"user": "sleep 600"}), encode_batch_request("sleep 600", 2)):
            connections.append(send_bytes(data))
            assert process.stdout.readline() == "step\n"
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 0
        assert not any(map(read_until_closed, connections))
