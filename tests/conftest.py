"""Settings and fixtures for all tests. Dialogues in the tests are model-written."""

import contextlib
import importlib
import io
import json
import os
import pathlib
import sys

import jaxtyping
import pytest

# Array shapes in these modules' annotations are checked on every call.
CHECKED = ["nn.lstm", "models.gsat.decoder"]
with jaxtyping.install_import_hook([f"gsat_jax.{name}" for name in CHECKED], "beartype.beartype"):
    import gsat_jax.tracker  # noqa: F401

FOODS = ["thai", "greek", "north american", "tapas", "korean"]
AREAS = ["north", "south", "docks"]
SMALL = ["--embedding_dim=16", "--hidden_dim=16", "--spelling_dim=32", "--batch_size=16"]
# These options make longer turns, and each shape takes seconds to compile.
ONE_SHAPE = ["--splice_rate=0", "--reword_rate=0", "--template_rate=0"]
LONGEST_FILES = ("test_jobs.py", "test_tutorial.py", "test_real_woz.py", "test_real_sim.py", "test_typed_slots.py")


def pytest_collection_modifyitems(items):
    """Starts the longest files first, so that the slow tier's two processes finish together."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GSAT_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def real_corpora():
    if not os.environ.get("GSAT_JAX_RAW"):
        pytest.skip("set GSAT_JAX_RAW to the directory that holds woz/, dstc2/, m2m/, sgd/ and multiwoz21/")
    return pathlib.Path(os.environ["GSAT_JAX_RAW"])


def _run_command(name, *arguments, status=0):
    """Runs a command in this process. Returns its stdout, or its stderr where it is meant to fail."""
    module = importlib.import_module(f"launch.{name}")
    module.OPTIONS.unparse_flags()
    out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            module.run_command(module.main, module.OPTIONS, module.__doc__)
    assert exit_info.value.code == status, err.getvalue()
    return err.getvalue() if status else out.buffer.getvalue().decode()


@pytest.fixture(scope="session")
def launch():
    return _run_command


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """A data directory of turns so short that they all have one padded shape."""

    def build_dialogue(number, food, area):
        asked, both = [{"act": "request", "slot": "area"}], {"food": food, "area": area}
        ending = [
            {"user": "forget the food", "state": {"area": area}},
            {"user": "their phone please", "state": both, "requests": ["phone"]},
            {"user": "where is it", "state": both, "requests": ["address"]},
            {"user": "thank you", "state": both},
        ]
        turns = [
            {"user": ["some {} food", "{} please", "i like {}"][number % 3].format(food), "state": {"food": food}},
            {"user": "any" if area == "dontcare" else f"the {area}", "system_acts": asked, "state": both},
            ending[number % len(ending)],
        ]
        return json.dumps({"id": f"d{number}", "turns": turns}) + "\n"

    directory = tmp_path_factory.mktemp("toy data")
    schema = {"slots": {"food": {"values": FOODS}, "area": {"values": AREAS}}, "requestable": ["phone", "address"]}
    (directory / "schema.json").write_text(json.dumps(schema))
    lines = [build_dialogue(n, FOODS[n % 5], [*AREAS, "dontcare"][n // 5 % 4]) for n in range(80)]
    for split, part in {"train": lines[:60], "dev": lines[60:70], "test": lines[70:]}.items():
        (directory / f"{split}.jsonl").write_text("".join(part))
    return directory


@pytest.fixture(scope="session")
def toy_flags(toy_data):
    return [f"--data={toy_data}", *SMALL, *ONE_SHAPE, "--epochs=14", "--learning_rate=0.02"]


@pytest.fixture(scope="session")
def toy_run(toy_flags, tmp_path_factory):
    """The workdir of a small G-SAT, trained on the toy data."""
    workdir = tmp_path_factory.mktemp("toy run")
    _run_command("train", *toy_flags, f"--workdir={workdir}")
    return workdir
