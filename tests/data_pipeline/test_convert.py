import subprocess
import sys

import pytest
from absl import flags

from data_pipeline.corpus import SPLITS
from data_pipeline.datasets import load_dataset
from data_pipeline.folder import read_folder, write_folder
from gsat_jax.errors import InputError
from launch.common.command import parse_flags
from launch.common.input_flags import define_data_flags, load_corpus


def load_from_flags(*arguments):
    options = flags.FlagValues()
    define_data_flags(options)
    parse_flags(options, list(arguments))
    return load_corpus(options)


@pytest.mark.parametrize("dataset_flags", ["woz/de", "dstc2", "m2m/all --oracle_lu", "quickstart"])
def test_a_converted_directory_equals_the_corpus(dataset_flags, woz_dir, dstc2_dir, m2m_dir, tmp_path):
    raw_dir = {"woz": woz_dir, "dst": dstc2_dir, "m2m": m2m_dir}.get(dataset_flags[:3], "")
    corpus = load_from_flags(*f"--dataset={dataset_flags}".split(), f"--raw_dir={raw_dir}")
    write_folder(corpus, tmp_path / "data")
    converted = read_folder(tmp_path / "data")
    assert converted.schema == corpus.schema
    assert all(converted.split(name) == corpus.split(name) for name in SPLITS)


def test_data_overrides_a_flagfiles_dataset(tmp_path):
    write_folder(load_dataset("quickstart"), tmp_path / "data")
    (tmp_path / "recipe.flags").write_text("--dataset=m2m/sim_r\n--oracle_lu\n")
    corpus = load_from_flags(f"--data={tmp_path / 'data'}", f"--flagfile={tmp_path / 'recipe.flags'}")
    assert corpus.name == str(tmp_path / "data")


@pytest.mark.parametrize("output", [".", ".."])
def test_the_output_may_be_the_working_directory_or_its_parent(launch, tmp_path, monkeypatch, output):
    (working_directory := tmp_path / "child").mkdir()
    (working_directory / "notes.txt").write_text("kept")
    monkeypatch.chdir(working_directory)
    launch("convert", "--dataset=quickstart", f"--output={output}")
    assert read_folder(output).split("dev") == load_dataset("quickstart").split("dev")
    assert (working_directory / "notes.txt").read_text() == "kept"


@pytest.mark.parametrize("name", ["schema.json", "test.jsonl"])
def test_an_existing_data_file_is_never_replaced(launch, tmp_path, name):
    (tmp_path / name).write_text("kept")
    assert f"already contains {name}" in launch("convert", "--dataset=quickstart", f"--output={tmp_path}", status=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_data_or_dataset_is_required():
    with pytest.raises(InputError, match="--data=DIRECTORY"):
        load_from_flags()


@pytest.mark.slow
def test_the_command_needs_no_tfds_for_built_in_data_and_overwrites_nothing(tmp_path):
    arguments = ["-m", "launch.convert", "--dataset=quickstart", f"--output={tmp_path / 'my data'}"]
    first = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True)
    assert (first.returncode, first.stdout) == (0, "")
    assert "msgspec" in first.stderr and "tensorflow_datasets" not in first.stderr
    assert read_folder(tmp_path / "my data").split("dev") == load_dataset("quickstart").split("dev")
    second = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert second.returncode == 2
    assert "already contains" in second.stderr and "Traceback" not in second.stderr
