import functools
import hashlib
import http.server
import os
import shutil
import socket
import subprocess
import sys
import threading

import pytest

from data_pipeline import builders
from data_pipeline.corpora import m2m, restaurant8k, woz
from data_pipeline.datasets import load_dataset
from data_pipeline.folder import read_folder
from gsat_jax.errors import InputError


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


def compute_checksums(directory):
    contents = {path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*.json")}
    return {name: (len(data), hashlib.sha256(data).hexdigest()) for name, data in contents.items()}


@pytest.fixture
def publisher_directory(tmp_path, woz_dir, m2m_dir, monkeypatch):
    """A loopback server in place of the publishers, with the tiny corpora and their checksums."""
    root = tmp_path / "served"
    shutil.copytree(woz_dir, root / "data/woz", ignore=shutil.ignore_patterns("ontology*"))
    shutil.copytree(woz_dir, root / "ontologies", ignore=shutil.ignore_patterns("woz*"))
    shutil.copytree(m2m_dir / "sim-M", root / "sim-M")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(QuietHandler, directory=root)) as server:
        for reader, file_checksums in [(woz, compute_checksums(woz_dir)), (m2m, compute_checksums(m2m_dir))]:
            monkeypatch.setattr(reader, "_SOURCE", f"http://127.0.0.1:{server.server_port}")
            monkeypatch.setattr(reader, "_CHECKSUMS", {name: file_checksums[name] for name in reader._CHECKSUMS})
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield root
        server.shutdown()


@pytest.fixture
def socket_attempts(monkeypatch):
    """Records each attempt to use the network, and makes it fail."""
    attempts = []

    def record_and_fail(*args, **kwargs):
        attempts.append(args)
        raise OSError("no network in this test")

    monkeypatch.setattr(socket.socket, "__init__", record_and_fail)
    monkeypatch.setattr(socket, "getaddrinfo", record_and_fail)
    return attempts


def test_downloads_give_the_same_corpus_and_happen_once(publisher_directory, woz_dir, m2m_dir):
    for name, raw_dir in [("woz/it", woz_dir), ("m2m/sim_m", m2m_dir)]:
        assert load_dataset(name).split("train") == load_dataset(name, raw_dir).split("train")
    shutil.rmtree(publisher_directory)
    assert len(load_dataset("woz/it").split("dev")) == 1


@pytest.mark.parametrize(("corrupt", "cause"), [(lambda path: path.write_text("[]"), "checksum"), (os.remove, "404")])
def test_a_bad_download_is_rejected_and_can_be_retried(publisher_directory, woz_dir, corrupt, cause):
    corrupt(publisher_directory / "data/woz/woz_test_en.json")
    with pytest.raises(InputError, match=f"(?s)could not be downloaded.*{cause}.*--raw_dir"):
        load_dataset("woz/en")
    shutil.copy(woz_dir / "woz_test_en.json", publisher_directory / "data/woz")
    assert len(load_dataset("woz/en").split("test")) == 1


def test_without_a_network_the_message_offers_raw_dir(publisher_directory, socket_attempts):
    with pytest.raises(InputError, match=r"(?s)could not be downloaded.*--raw_dir"):
        load_dataset("woz/en")
    assert 0 < len(socket_attempts) <= 4 * len(woz.get_downloads("en"))


@pytest.mark.parametrize("name", ["dstc2", "m2m/sim_r", "m2m/all"])
def test_a_corpus_without_checksums_says_where_to_get_it(socket_attempts, name):
    with pytest.raises(InputError, match=r"Get it from https://.*--raw_dir"):
        load_dataset(name)


def test_building_from_raw_dir_opens_no_socket_and_prints_no_result(woz_dir, socket_attempts, capfd):
    assert len(load_dataset("woz/en", woz_dir).split("test")) == 1
    assert (socket_attempts, capfd.readouterr().out) == ([], "")


def test_the_cache_is_keyed_by_the_contents_of_the_raw_files(woz_dir, tmp_path):
    first = builders.prepare("woz/en", woz_dir)
    assert builders.prepare("woz/en", shutil.copytree(woz_dir, tmp_path / "moved")).data_dir == first.data_dir
    path = woz_dir / "woz_test_en.json"
    before = path.stat()
    path.write_text(path.read_text().replace("Lunch", "Munch"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_dataset("woz/en", woz_dir).split("test")[0].turns[0].user.startswith("Munch")


def test_a_damaged_raw_file_is_named(woz_dir):
    (woz_dir / "woz_test_en.json").write_text('[{"dialogue_idx": 1}]')
    with pytest.raises(InputError, match=r"woz_test_en\.json: .*`dialogue`"):
        load_dataset("woz/en", woz_dir)


@pytest.mark.slow
def test_two_processes_convert_at_once_and_one_builds(woz_dir, tmp_path):
    command = [sys.executable, "-m", "launch.convert", "--dataset=woz/de", f"--raw_dir={woz_dir}"]
    runs = [subprocess.Popen([*command, f"--output={tmp_path / n}"], stderr=subprocess.PIPE, text=True) for n in "ab"]
    log = "".join(run.communicate()[1] for run in runs)
    assert [run.returncode for run in runs] == [0, 0], log
    assert sorted(line.split()[0] for line in log.splitlines()) == ["Preparing", "Wrote", "Wrote"]
    assert read_folder(tmp_path / "a").split("train") == read_folder(tmp_path / "b").split("train")


@pytest.mark.slow
def test_the_pinned_checksums_are_those_of_the_real_files(real_corpora):
    for reader, name in [(woz, "woz"), (m2m, "m2m"), (restaurant8k, "restaurant8k")]:
        assert reader._CHECKSUMS.items() <= compute_checksums(real_corpora / name).items()


def test_a_split_of_several_shards_keeps_its_order(woz_dir, monkeypatch):
    monkeypatch.setattr(builders, "_DIALOGUES_PER_SHARD", 4)
    assert builders.prepare("woz/en", woz_dir).info.splits["train"].shard_lengths == [4, 4, 4, 4, 2]
    ids = [dialogue.id for dialogue in load_dataset("woz/en", woz_dir).split("train")]
    assert ids == ["30", "4", "100", *map(str, range(5, 20))]


@pytest.mark.parametrize("missing_module", ["tensorflow_datasets", "array_record"])
def test_without_tfds_only_an_uncached_corpus_fails_and_the_error_names_python_3_14(
    launch, woz_dir, tmp_path, monkeypatch, missing_module
):
    expected = load_dataset("woz/en", woz_dir).split("train")
    monkeypatch.setitem(sys.modules, missing_module, None)
    monkeypatch.delitem(sys.modules, "data_pipeline.builders")
    monkeypatch.delattr("data_pipeline.builders")
    assert load_dataset("woz/en", woz_dir).split("train") == expected

    output_directory = tmp_path / "converted"
    stderr = launch("convert", "--dataset=woz/it", f"--raw_dir={woz_dir}", f"--output={output_directory}", status=2)
    [message] = stderr.splitlines()
    assert missing_module in message and "Python 3.14" in message and "--data=" in message
    assert not output_directory.exists()


@pytest.mark.slow
def test_the_data_commands_import_neither_jax_nor_tfds_once_a_dataset_is_built(woz_dir, tmp_path):
    built = load_dataset("woz/en", woz_dir)
    script = "import runpy, sys; sys.modules.update(jax=None, tensorflow_datasets=None); "
    script += "runpy.run_module(sys.argv.pop(1), {}, '__main__')"
    convert = ["launch.convert", "--dataset=woz/en", f"--raw_dir={woz_dir}", f"--output={tmp_path}/out"]
    for arguments in (convert, ["launch.check", f"--data={tmp_path}/out"]):
        subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert read_folder(tmp_path / "out").split("train") == built.split("train")
