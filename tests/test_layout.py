"""What may import what."""

import ast
import functools
import json
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PACKAGES = ["gsat_jax", "data_pipeline", "launch", "benchmarks"]
# A module may import only its own layer and those before it.
LIBRARY_LAYERS = [
    "errors",
    "io",
    "text",
    "dialogue",
    "state",
    "json_schema",
    "schema",
    "canonicalization",
    "runtime",
    "kernels",
    "nn",
    "vectors",
    "augmentation",
    "models",
]
LIBRARY_LAYERS += ["tracker", "convlab", "evaluation", "training", "profiling"]
TRACKER_PACKAGES = [f"gsat_jax.models.{name}" for name in ("gsat", "candidates", "published")]


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True, cwd=ROOT).stdout


@functools.cache
def list_imports(path):
    """Returns the dotted name of everything that the file imports, inside functions too."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [
        f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
    ]
    return names + [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]


def list_files(module):
    path = ROOT / module.replace(".", "/")
    return list(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]


def find_imports(module, forbidden):
    prefixes = tuple(f"{name}." for name in forbidden)
    return [
        (path.name, name)
        for path in list_files(module)
        for name in list_imports(path)
        if f"{name}.".startswith(prefixes)
    ]


@pytest.mark.parametrize("package", PACKAGES[:-1])
def test_packages_import_in_one_direction(package):
    assert find_imports(package, ["gsat_jax"])
    assert not find_imports(package, [*PACKAGES[PACKAGES.index(package) + 1 :], "torch", "tensorflow"])


def test_library_layers_import_in_one_direction():
    assert {path.stem for path in (ROOT / "gsat_jax").glob("[a-z]*") if path.suffix != ".typed"} == set(LIBRARY_LAYERS)
    for index, layer in enumerate(LIBRARY_LAYERS):
        assert not find_imports(f"gsat_jax.{layer}", [f"gsat_jax.{name}" for name in LIBRARY_LAYERS[index + 1 :]])


@pytest.mark.parametrize("package", TRACKER_PACKAGES)
def test_no_tracker_imports_another(package):
    assert not find_imports(package, set(TRACKER_PACKAGES) - {package})


def test_the_library_does_not_handle_signals_or_exit():
    assert not find_imports("gsat_jax", ["signal"])
    assert not [path.name for path in list_files("gsat_jax") if "os._exit" in path.read_text()]


@pytest.mark.slow
def test_serving_imports_no_training_library_and_importing_sets_nothing(toy_run):
    script = f"""
import sys, jax
before = dict(jax.config.values)
from gsat_jax import Tracker
assert all(jax.config.values[name] == value for name, value in before.items())
tracker = Tracker.load({str(toy_run / "model")!r})
print(tracker.update(tracker.start(), "i like thai").values["food"])
print([name for name in ("optax", "orbax.checkpoint", "tensorflow_datasets", "huggingface_hub") if name in sys.modules])
"""
    assert run_python("-c", script).split() == ["thai", "[]"]


@pytest.mark.slow
def test_a_new_process_gives_the_score_that_training_reported(toy_run, toy_data):
    printed = run_python("-m", "launch.evaluate", f"--model={toy_run}/model", f"--data={toy_data}", "--split=dev")
    metrics, reported = json.loads(printed), json.loads((toy_run / "result.json").read_text())
    for metric_name in ("joint_goal", "turn_request", "brier_score"):
        assert metrics[metric_name] == pytest.approx(reported[metric_name], rel=1e-4)


@pytest.mark.slow
def test_a_new_process_trains_the_same_model_without_tfds(toy_run, tmp_path):
    script = (
        "import runpy, sys; sys.modules['tensorflow_datasets'] = None; runpy.run_module('launch.train', {}, '__main__')"
    )
    run_python("-c", script, f"--flagfile={toy_run}/run.flags", f"--workdir={tmp_path}")
    assert (tmp_path / "model/weights.safetensors").read_bytes() == (toy_run / "model/weights.safetensors").read_bytes()
