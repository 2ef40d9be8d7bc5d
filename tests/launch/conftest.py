"""Fixtures for a server process, a browser and a data directory."""

import contextlib
import json
import shutil
import subprocess
import sys

import pytest

_MARKUP_TEXT = '</script><img src=x onerror="window.hacked=1"><b>\'{{ 7*7 }}&amp;'


@contextlib.contextmanager
def _start_server(*arguments, entry_point=("-m", "launch.serve")):
    """Yields the process and its URL."""
    command = [sys.executable, *entry_point, "--port=0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready_line = process.stdout.readline()
            assert ready_line.startswith("Ready at "), process.stderr.read()
            yield process, ready_line.split()[-1]
        finally:
            process.kill()


@pytest.fixture(scope="session")
def start_server_process():
    return _start_server


@pytest.fixture(scope="session")
def markup_text():
    """Text that a browser would run or render as markup if it were not escaped."""
    return _MARKUP_TEXT


@pytest.fixture
def create_data_directory(tmp_path):
    """A function that writes a data directory with `schema`, and with `dialogues` as its test split."""

    def create_directory(schema, dialogues):
        (tmp_path / "schema.json").write_text(json.dumps(schema))
        (tmp_path / "test.jsonl").write_text("".join(json.dumps(dialogue) + "\n" for dialogue in dialogues))
        return tmp_path

    return create_directory


@pytest.fixture
def page():
    """A tab of headless Chromium. A script's error, or a request to any other address, fails the test."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("install Chromium, and put it on PATH as chromium")
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page()
        errors, urls = [], []
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("request", lambda request: urls.append(request.url))
        yield tab
        assert not errors and tab.evaluate("window.hacked") is None
        assert all(url.startswith((tab.url, "data:")) for url in urls)


@pytest.fixture
def typed_schema(tmp_path):
    """The path of a schema with a date, a bounded integer and a `multiple` slot."""
    slots = {
        "date": {"type": "date"},
        "guests": {"type": "integer", "minimum": 1, "maximum": 5},
        "toppings": {"values": ["ham", "olives", "salt, pepper"], "multiple": True},
    }
    (path := tmp_path / "typed.json").write_text(json.dumps({"slots": slots}))
    return path
