import shlex

import pytest

from data_pipeline.folder import read_folder
from gsat_jax.errors import InputError

SCHEMA = '{"slots": {"food": {}}}'
SHEET = "conversation,speaker,text,food\n1,user,thai please,thai\n2,user,greek,greek\n"
NLU = "nlu:\n- intent: inform\n  examples: |\n    - [thai](food) please\n    - [greek](food)\n"
LOG = '{"messages": [{"role": "user", "content": "thai please"}]}\n'


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True, parents=True)
        (directory / name).write_text(text)


@pytest.mark.parametrize(
    "files, data",
    [
        ({"my chats.csv": SHEET}, "my chats.csv"),
        ({"d/schema.json": SCHEMA, "d/train.csv": SHEET}, "d"),
        ({"d/schema.json": SCHEMA, "d/train.jsonl": SHEET}, "d"),
        ({"bot/domain.yml": "slots: {food: {type: text}}", "bot/data/nlu.yml": NLU}, "bot"),
        ({"nlu.yml": NLU}, "nlu.yml"),
    ],
)
def test_the_command_in_the_error_of_check_gives_a_valid_directory(launch, tmp_path, files, data):
    write_files(tmp_path, files)
    error = launch("check", f"--data={tmp_path / data}", status=2)
    arguments = shlex.split(error.partition("python -m launch.convert")[2])
    launch("convert", *arguments)
    assert "No errors" in launch("check", arguments[-1].replace("--output", "--data"))


@pytest.mark.parametrize("name, data", [("logs.jsonl", "logs.jsonl"), ("logs.json", ""), ("train.jsonl", "")])
def test_reading_chat_logs_gives_the_command(tmp_path, name, data):
    write_files(tmp_path, {name: LOG})
    with pytest.raises(InputError, match=f"launch.convert --input_format=messages --input=.*{name}"):
        read_folder(tmp_path / data)


@pytest.mark.parametrize(
    "files",
    [
        {"menu.csv": "dish,price\n"},
        {"dev.jsonl": '{"turns": [{"user": "a", "state": {"role": "user"}}]}', "chats.csv": SHEET},
    ],
)
def test_other_files_in_a_data_directory_are_ignored(tmp_path, files):
    write_files(tmp_path, files | {"schema.json": SCHEMA})
    assert list(read_folder(tmp_path).schema.slots) == ["food"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--input=a.csv", "--input_format=messages|csv|rasa"),
        ("--dataset=quickstart --schema=a.json", "cannot be combined"),
        ("--input=a.csv --input_format=csv --now=today", "--now: now must be"),
        ("--input=missing.csv --input_format=csv", "missing.csv: cannot be read"),
        ("--input=missing --input_format=rasa", "missing does not exist"),
    ],
)
def test_invalid_import_flags_write_nothing(launch, tmp_path, arguments, message):
    assert message in launch("convert", *arguments.split(), f"--output={tmp_path / 'data'}", status=2)
    assert not list(tmp_path.iterdir())
