"""What all commands share: `--help`, flagfiles, and exit statuses."""

import errno
import importlib
import os
import re
import subprocess
import sys

import pytest
from etils import epath

from gsat_jax import InputError, Tracker
from gsat_jax.runtime.distributed import run_on_primary_process

COMMANDS = ["chat", "check", "convert", "evaluate", "predict", "profile", "serve", "sweep", "train"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_exactly_the_commands_flags_and_each_takes_a_flagfile(launch, name, tmp_path):
    listed = re.findall(r"^  --(?:\[no\])?(\w+): \w", launch(name, "--help"), re.MULTILINE)
    assert listed == [*importlib.import_module(f"launch.{name}").OPTIONS, "flagfile"]
    assert re.fullmatch(r"error: (--\w+ is required\. )+\(--help lists the flags\)\n", launch(name, status=2))
    (tmp_path / "a.flags").write_text("--from_the_file")
    assert "from_the_file" in launch(name, f"--flagfile={tmp_path}/a.flags", status=2)


@pytest.mark.parametrize(("code", "status"), [(errno.EACCES, 2), (errno.ENAMETOOLONG, 2), (errno.EIO, 1), (None, 1)])
def test_a_read_error_is_a_user_error_only_for_an_invalid_path(launch, toy_data, monkeypatch, code, status):
    def raise_os_error(*_):
        raise OSError(code, "the cause")

    monkeypatch.setattr(type(epath.Path(toy_data)), "open", raise_os_error)
    for flag in f"--schema={toy_data}/schema.json", f"--input={toy_data}/test.jsonl":
        assert re.fullmatch(r"error: .*the cause\.?\n", launch("predict", "--model=rule", flag, status=status))
    with pytest.raises(InputError if status == 2 else OSError, match="the cause"):
        run_on_primary_process(raise_os_error)


def test_a_full_disk_exits_with_1_and_a_file_as_parent_directory_with_2(launch, toy_data, monkeypatch, tmp_path):
    def raise_os_error(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert "schema.json" in launch("convert", f"--data={toy_data}", f"--output={toy_data}/schema.json/out", status=2)
    monkeypatch.setattr(type(epath.Path(tmp_path)), "write_bytes", raise_os_error)
    assert "No space left" in launch("convert", f"--data={toy_data}", f"--output={tmp_path}/out", status=1)
    assert not any(tmp_path.iterdir())


def test_oracle_lu_with_data_prints_a_warning(launch, toy_data):
    flags = [f"--data={toy_data}", f"--output={toy_data}"]
    assert "--oracle_lu is ignored" in launch("convert", *flags, "--oracle_lu", status=2)
    assert "--oracle_lu" not in launch("convert", *flags, status=2)


@pytest.mark.slow
def test_a_closed_pipe_ends_a_command_quietly_and_not_as_a_success(toy_data):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        [sys.executable, "-m", "launch.check", f"--data={toy_data}"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.slow
def test_any_text_can_be_printed_in_an_ascii_terminal():
    script = "from absl import flags; from launch.common import command; "
    script += "command.run_command(lambda: print('caf\\xe9'), flags.FlagValues(), '')"
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert output == b"caf\\xe9\n"


def test_a_wrong_output_or_a_damaged_sweep_is_rejected_before_any_work(launch, toy_data, tmp_path):
    assert "is a directory" in launch("predict", "--model=rule", "--input=unread", f"--output={tmp_path}", status=2)
    (tmp_path / "sweep_dev.json").write_text("{}")
    flags = [f"--data={toy_data}", f"--workdir={tmp_path}/new", f"--against={tmp_path}"]
    assert "sweep_dev.json: " in launch("sweep", *flags, status=2) and not (tmp_path / "new").exists()


def test_the_library_rejects_none_as_a_path_or_as_dialogues():
    with pytest.raises(InputError, match="model directory"):
        Tracker.load(None)
    with pytest.raises(InputError, match="dialogues"):
        list(Tracker.load("rule").track(None))
