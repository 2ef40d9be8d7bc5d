import pytest

from data_pipeline.folder import read_folder
from data_pipeline.importers import result
from data_pipeline.importers.result import ImportResult, write_import
from gsat_jax.dialogue import Dialogue, Labels, Turn
from gsat_jax.errors import InputError
from gsat_jax.schema import Schema

SCHEMA = Schema.load({"slots": {"name": {}}})


def build_dialogues(names, scored=True):
    return [
        Dialogue(str(index), (Turn(f"I am {name}"),), (Labels({"name": (str(name),)}, scored=scored),))
        for index, name in enumerate(names)
    ]


def write_and_read_texts(dialogues, directory):
    write_import(ImportResult(SCHEMA, iter(dialogues)), directory)
    readers = read_folder(directory).readers
    return {split: sorted(dialogue.turns[0].user for dialogue in read()) for split, read in readers.items()}


@pytest.mark.parametrize(
    "count, expected_sizes", [(1, [1]), (2, [1, 1]), (9, [8, 1]), (10, [8, 1, 1]), (100, [80, 10, 10])]
)
def test_split_sizes(count, expected_sizes, tmp_path):
    assert list(map(len, write_and_read_texts(build_dialogues(range(count)), tmp_path).values())) == expected_sizes


def test_splits_ignore_input_order_and_keep_duplicates_together(tmp_path):
    names = [*range(30), *range(30), *[99] * 40]
    texts = write_and_read_texts(build_dialogues(names), tmp_path / "forward")
    assert texts == write_and_read_texts(build_dialogues(names[::-1]), tmp_path / "reversed")
    assert sum(len(set(split)) for split in texts.values()) == 31
    assert len(texts["dev"]) == len(texts["test"]) == 10


def test_unscored_dialogues_are_never_held_out(tmp_path):
    texts = write_and_read_texts(build_dialogues(range(50), scored=False) + build_dialogues("ab"), tmp_path)
    assert texts["dev"] in (["I am a"], ["I am b"])


def test_an_empty_result_writes_nothing_and_gives_the_reasons(tmp_path):
    empty = ImportResult(SCHEMA, [])
    empty.skipped.add_finding("line 1", "it has no user message.")
    with pytest.raises(InputError, match="line 1: it has no user message"):
        write_import(empty, tmp_path / "data")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("limit", ["MAX_DIALOGUES", "MAX_TURNS", "MAX_LINE_BYTES"])
def test_input_over_a_limit_writes_nothing(limit, monkeypatch, tmp_path):
    monkeypatch.setattr(result, limit, 0)
    with pytest.raises(InputError, match="limit"):
        write_import(ImportResult(SCHEMA, build_dialogues("a")), tmp_path / "data")
    assert not list(tmp_path.iterdir())
