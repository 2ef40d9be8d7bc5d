"""`write_atomically` keeps permissions and other files, and exposes no partial output."""

import errno
import os
import pathlib
import stat

import pytest
from etils import epath

from gsat_jax.io.files import remove_staging_directories, write_atomically, write_text


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)  # noqa: PTH116 (`epath` has its own `stat`)


def write_directory(path, text):
    with write_atomically(path, commit_file="index") as directory:
        (directory / "nested").mkdir(parents=True)
        for name in "index", "nested/rows":
            (directory / name).write_text(text)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666])
def test_a_replaced_file_keeps_its_mode_and_is_private_until_then(tmp_path, mode):
    (path := tmp_path / "file").touch()
    path.chmod(mode)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert get_mode(temporary_path.parent) == 0o700
    assert (path.read_text(), get_mode(path), list(tmp_path.iterdir())) == ("new", mode, [path])


def test_a_new_output_gets_the_default_mode(tmp_path):
    write_directory(tmp_path / "output", "new")
    (tmp_path / "directory").mkdir()
    (tmp_path / "file").touch()
    assert get_mode(tmp_path / "output") == get_mode(tmp_path / "directory")
    assert get_mode(tmp_path / "output/index") == get_mode(tmp_path / "file")


@pytest.mark.parametrize("is_permitted", [True, False])
def test_the_group_is_kept_or_else_gains_no_access(tmp_path, monkeypatch, is_permitted):
    (path := tmp_path / "file").touch()
    groups = ({12345} if os.geteuid() == 0 else set(os.getgroups())) - {path.stat().st_gid}
    if not groups:
        pytest.skip("the user is in one group only")
    os.chown(path, -1, group := min(groups))
    path.chmod(0o660)

    def deny_chown(*_):
        raise PermissionError

    if not is_permitted:
        monkeypatch.setattr(os, "chown", deny_chown)
    write_text(path, "new")
    assert (path.stat().st_gid == group, get_mode(path)) == (is_permitted, 0o660 if is_permitted else 0o600)


def test_a_directory_is_updated_in_place_and_keeps_modes_and_other_files(tmp_path):
    write_directory(tmp_path, "old")
    modes = {".": 0o750, "nested": 0o700, "index": 0o600, "nested/rows": 0o640, "notes~": 0o600, "nested/own": 0o600}
    for name, mode in modes.items():
        (tmp_path / name).touch()
        (tmp_path / name).chmod(mode)
    inode = tmp_path.stat().st_ino  # a mount point or a working directory must not be renamed
    write_directory(tmp_path, "new")
    assert {str(path.relative_to(tmp_path)): get_mode(path) for path in [tmp_path, *tmp_path.rglob("*")]} == modes
    assert tmp_path.stat().st_ino == inode and (tmp_path / "nested/rows").read_text() == "new"


def test_the_commit_file_never_marks_a_partly_updated_directory(tmp_path, monkeypatch):
    write_directory(tmp_path, "old")
    replace, observed = pathlib.Path.replace, []

    def record_replace(source, target):
        observed.append((target.name, (tmp_path / "index").exists()))
        return replace(source, target)

    monkeypatch.setattr(pathlib.Path, "replace", record_replace)
    write_directory(tmp_path, "new")
    assert observed == [("rows", False), ("index", False)]


def test_a_file_never_replaces_a_directory(tmp_path):
    (tmp_path / "index").mkdir()
    with pytest.raises(IsADirectoryError):
        write_directory(tmp_path, "new")
    with pytest.raises(IsADirectoryError):
        write_text(tmp_path / "index", "new")
    assert [(path.name, path.is_dir()) for path in tmp_path.rglob("*")] == [("index", True)]


def test_a_full_disk_keeps_the_old_file_and_names_it(tmp_path):
    write_text(path := tmp_path / ("x" * 255), "old")
    with pytest.raises(OSError, match=path.name), write_atomically(path):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


def test_only_the_staging_directories_of_the_given_target_are_removed(tmp_path):
    kept_names = {".env.old", ".model.1.old", ".model.1.draft", ".states.jsonl.abcd1234.gsat-jax-tmp"}
    for name in [*kept_names, ".model.abcd1234.gsat-jax-tmp"]:
        (tmp_path / name).mkdir()
    remove_staging_directories(epath.Path(tmp_path / "model"))
    assert {path.name for path in tmp_path.iterdir()} == kept_names
