"""Follows docs/tutorial.md verbatim, except for the server's port, in an empty directory and from the built wheel."""

import contextlib
import json
import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]
TUTORIAL = ROOT / "docs/tutorial.md"
CODE_BLOCK = re.compile(r"(?:as\s`(?P<name>[^`]+)`:\n\n)?```(?P<language>\w+)\n(?P<text>.*?)```", re.DOTALL)
SERVE_COMMAND = "python -m launch.serve "


def remove_numbers(output):
    return [re.sub(r"\d+", "", " ".join(line.split())) for line in output.splitlines()]


@pytest.fixture
def installed_wheel(tmp_path_factory):
    """A directory with the package as pip builds and installs it. The build runs in a copy, since it writes files."""
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in ("gsat_jax", "data_pipeline", "launch"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", f"--target={target}", source], check=True
    )
    return target


@pytest.mark.slow
def test_the_tutorial_commands_print_the_documented_output(
    start_server_process, installed_wheel, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(installed_wheel))
    location = subprocess.check_output([sys.executable, "-c", "import gsat_jax; print(gsat_jax.__file__)"], text=True)
    assert location.startswith(str(installed_wheel))
    monkeypatch.setenv("PATH", str(pathlib.Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    files, checked_output_count = {}, 0
    with contextlib.ExitStack() as server:
        for name, language, text in CODE_BLOCK.findall(TUTORIAL.read_text()):
            if name:
                files[name] = text
                pathlib.Path(name).parent.mkdir(exist_ok=True)
                pathlib.Path(name).write_text(text)
            elif text.startswith(SERVE_COMMAND):
                server.close()
                _, url = server.enter_context(
                    start_server_process(*shlex.split(text.removeprefix(SERVE_COMMAND)), "--port=0")
                )
            elif language == "sh":
                if "bot.py" in text:
                    pathlib.Path("bot.py").write_text(files["bot.py"].replace("http://127.0.0.1:8000", url))
                result = subprocess.run(["bash", "-e", "-o", "pipefail", "-c", text], capture_output=True, text=True)
                assert result.returncode == 0, text + result.stdout + result.stderr
            elif language == "text":
                expected = remove_numbers(text)
                assert remove_numbers(result.stdout)[-len(expected) :] == expected
                checked_output_count += 1
    assert checked_output_count == TUTORIAL.read_text().count("```text") > 0
    before, after = (json.loads((tmp_path / name).read_text())["joint_goal"] for name in ("before.json", "after.json"))
    assert before < after and "Joint goal" in (tmp_path / "report.html").read_text()
