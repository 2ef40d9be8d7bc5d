"""`launch.train` and `launch.sweep`, as a user runs them."""

import contextlib
import json
import os
import pathlib
import shutil
import socket

import fsspec.implementations.memory
import numpy as np
import pytest
from absl import flags
from etils import epath

import launch as launch_package
from gsat_jax import InputError
from gsat_jax.evaluation.metrics import evaluate
from gsat_jax.models.gsat.model import GsatModel
from gsat_jax.models.serialization import load_model
from gsat_jax.training import loop
from gsat_jax.training.async_checkpointing import AsyncCheckpointer, save_active_runs
from gsat_jax.training.workdir import open_workdir, read_finished_result
from gsat_jax.vectors.sources import read_vectors
from launch.common import experiment
from launch.common.command import parse_flags
from launch.common.input_flags import load_corpus
from launch.common.training_flags import apply_recipe, build_plan, define_training_flags

RECIPES = sorted(pathlib.Path(launch_package.__file__).parent.glob("configs/*.flags"))


def read_weights(workdir):
    return (workdir / "model/weights.safetensors").read_bytes()


def read_curve(workdir):
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["loss"], line["joint_goal"]) for line in lines]


@contextlib.contextmanager
def interrupt_training(after_epochs):
    """Raises `KeyboardInterrupt` in training, in the middle of the epoch that follows `after_epochs` epochs."""
    set_latest = AsyncCheckpointer.set_latest

    def set_latest_and_interrupt(self, checkpoint):
        set_latest(self, checkpoint)
        if checkpoint.progress.epochs == after_epochs and checkpoint.progress.position.read_count:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AsyncCheckpointer, "set_latest", set_latest_and_interrupt)
        yield


class ObjectStore(fsspec.implementations.memory.MemoryFileSystem):
    """Files in memory, under gs:// names. It renames by copying, as a bucket does."""

    cachable = False

    def __init__(self):
        super().__init__()
        self.store, self.pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))

    def glob(self, path, **options):
        return [found.lstrip("/") for found in super().glob(path, **options)]


@pytest.fixture
def bucket(monkeypatch):
    """An in-memory bucket, which only `epath` can access."""
    store, backend = ObjectStore(), epath.backend.fsspec_backend
    monkeypatch.setattr(backend, "fs", lambda path: store)
    monkeypatch.setattr(epath.gpath, "_is_tf_installed", lambda: False)
    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *address, **_: pytest.fail(f"a connection to {address}"))
    return epath.Path("gs://fake-bucket")


def test_a_run_writes_its_best_model_and_its_logs(launch, toy_run, toy_data):
    steps, losses, scores = zip(*read_curve(toy_run), strict=True)
    assert len(steps) == 14 and list(steps) == sorted(set(steps)) and losses[-1] < losses[0] / 5
    result = json.loads((toy_run / "result.json").read_text())
    evaluated = json.loads(launch("evaluate", f"--model={toy_run}/model", f"--data={toy_data}", "--split=dev"))
    assert evaluated["joint_goal"] == result["joint_goal"] == max(scores[11:]) > 0.9
    assert evaluated["brier_score"] == pytest.approx(result["brier_score"])
    assert any((toy_run / "checkpoints").iterdir()) and any((toy_run / "tensorboard").glob("events.*"))


def test_a_run_interrupted_in_mid_epoch_resumes_from_its_own_flagfile(launch, toy_run, tmp_path):
    with interrupt_training(after_epochs=5):
        launch("train", f"--flagfile={toy_run}/run.flags", f"--workdir={tmp_path}", status=130)
    earlier_metrics = (tmp_path / "metrics.jsonl").read_text()
    (checkpoint,) = (tmp_path / "checkpoints").iterdir()
    assert read_curve(toy_run)[4][0] < int(checkpoint.name) < read_curve(toy_run)[5][0]
    shutil.copytree(checkpoint, tmp_path / "checkpoints/999", ignore=shutil.ignore_patterns("progress.json", "*.ocdbt"))
    (tmp_path / "model/.model.abcd1234.gsat-jax-tmp").mkdir()
    (tmp_path / "checkpoints/998.orbax-checkpoint-tmp").mkdir()
    (tmp_path / f".model.{os.getpid()}.draft").mkdir()  # all as a kill leaves them, the last in version 0.1.0
    user_copy = shutil.copytree(checkpoint, checkpoint.with_suffix(".bak"))
    (checkpoint / "desktop.ini").touch()  # both as a user leaves them
    checkpoint.chmod(0o700), (checkpoint / "progress.json").chmod(0o600)
    launch("train", f"--flagfile={tmp_path}/run.flags", f"--workdir={tmp_path}")
    assert (
        (tmp_path / "metrics.jsonl").read_text().startswith(earlier_metrics)
    )  # with their seconds: they did not run again
    assert read_weights(tmp_path) == read_weights(toy_run) and read_curve(tmp_path) == read_curve(toy_run)
    assert user_copy.exists() and len(list(tmp_path.glob("checkpoints/*"))) == 3 and not list(tmp_path.rglob("*-tmp"))
    assert [path.name for path in checkpoint.iterdir()] == ["desktop.ini"]
    last = tmp_path / f"checkpoints/{read_curve(toy_run)[-1][0]}"
    assert {path.stat().st_mode & 0o777 for path in [last, *last.rglob("*")]} == {0o700, 0o600}


@pytest.mark.slow
def test_a_moved_run_resumes_with_its_original_vocabulary_and_epoch_count(
    launch, toy_flags, toy_data, tmp_path, monkeypatch
):
    """Meanwhile the slots were reordered, the vector source was revised, and the default epoch count changed."""

    def build_flags(project):
        paths = f"--data={project}", f"--vectors={project}/words.txt", f"--workdir={project}/run"
        return *toy_flags, *paths, "--epochs=0"

    project = shutil.copytree(toy_data, tmp_path / "project")
    (project / "words.txt").write_text("thai 1 0\ngreek 0 1\nnorth -1 1\n")
    monkeypatch.setattr(loop, "_compute_default_epoch_count", lambda *_, **__: 14)
    with interrupt_training(after_epochs=12):
        launch("train", *build_flags(project), status=130)
    project = project.rename(tmp_path / "moved")
    (project / "schema.json").write_text(json.dumps(json.loads((project / "schema.json").read_text()), sort_keys=True))
    (project / "revised.txt").write_text("thai 0 1\ngreek 1 0\nnorth 1 -1\n")
    monkeypatch.setattr(experiment, "read_vectors", lambda _, words: read_vectors([f"{project}/revised.txt"], words))
    monkeypatch.setattr(loop, "_compute_default_epoch_count", lambda *_, **__: 20)

    moved_model = (project / "run/model").rename(
        project / "moved_model"
    )  # as in the first epoch, when there is no model
    assert "vocabulary_fingerprint" in launch("train", *build_flags(project), status=2)
    moved_model.rename(project / "run/model")
    result = json.loads(launch("train", *build_flags(project)))
    evaluated = json.loads(launch("evaluate", f"--model={project}/run/model", f"--data={project}", "--split=dev"))
    assert evaluated["joint_goal"] == result["joint_goal"] > 0.8 and len(read_curve(project / "run")) == 14
    assert load_model(project / "run/model").model.vectors.embed(["thai"]).tolist() == [[1, 0]]
    (project / "revised.txt").replace(project / "words.txt")
    assert "a different run: vectors is" in launch("train", *build_flags(project), status=2)


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 99}'])
def test_a_damaged_or_later_run_json_is_named(launch, toy_flags, tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    assert f"{tmp_path}/run.json: " in launch("train", *toy_flags, f"--workdir={tmp_path}", status=2)


def test_a_workdir_may_be_a_bucket(launch, toy_run, toy_flags, toy_data, bucket):
    with interrupt_training(after_epochs=5):
        launch("train", *toy_flags, f"--workdir={bucket}/run", status=130)
    earlier_metrics = (bucket / "run/metrics.jsonl").read_text()
    result = launch("train", *toy_flags, f"--workdir={bucket}/run")
    assert (bucket / "run/metrics.jsonl").read_text().startswith(earlier_metrics)
    assert read_weights(bucket / "run") == read_weights(toy_run) and read_curve(bucket / "run") == read_curve(toy_run)
    assert len(list(bucket.glob("run/checkpoints/*"))) == 1 and any(bucket.glob("run/tensorboard/events.*"))
    assert launch("train", *toy_flags, f"--workdir={bucket}/run") == result
    assert f"--data={toy_data}" in (bucket / "run/run.flags").read_text()
    evaluated = json.loads(launch("evaluate", f"--model={bucket}/run/model", f"--data={toy_data}", "--split=dev"))
    assert evaluated["joint_goal"] == json.loads(result)["joint_goal"]


def test_in_a_bucket_the_later_of_two_runs_continues(bucket):
    with open_workdir(bucket / "run", {}, "") as first, open_workdir(bucket / "run", {}, "") as second:
        second.log_metrics({"step": 2})
        with pytest.raises(InputError, match="claimed by another training process"):
            first.log_metrics({"step": 1})
    assert (bucket / "run/metrics.jsonl").read_text() == '{"step": 2}\n'


def test_a_finished_run_is_not_modified(launch, toy_run, toy_flags):
    before = (toy_run / "metrics.jsonl").read_text()
    printed = launch("train", *toy_flags, f"--workdir={toy_run}")
    assert json.loads(printed) == json.loads((toy_run / "result.json").read_text())
    assert (toy_run / "metrics.jsonl").read_text() == before


def test_the_result_of_a_deleted_model_does_not_mark_the_next_run_as_finished(toy_run, tmp_path):
    for name in "run.json", "result.json":
        shutil.copy(toy_run / name, tmp_path)
    with open_workdir(epath.Path(tmp_path), {"seed": 5}, ""):
        (tmp_path / "model").mkdir()
    assert read_finished_result(epath.Path(tmp_path), {"seed": 5}) is None


def test_a_workdir_with_another_run_or_other_files_is_rejected(launch, toy_run, toy_flags, toy_data, tmp_path):
    assert "seed is 0 there, 1 now" in launch("train", *toy_flags, f"--workdir={toy_run}", "--seed=1", status=2)
    edited = shutil.copytree(toy_data, tmp_path / "edited")
    (edited / "train.jsonl").write_text((edited / "train.jsonl").read_text().replace("please", "thanks", 1))
    assert "data_fingerprint" in launch("train", *toy_flags, f"--data={edited}", f"--workdir={toy_run}", status=2)
    assert "not a training run's" in launch("train", *toy_flags, f"--workdir={edited}", status=2)


def test_another_dev_set_makes_another_run(launch, toy_run, toy_flags, toy_data, tmp_path):
    edited = shutil.copytree(toy_data, tmp_path / "edited")
    shutil.copy(edited / "test.jsonl", edited / "dev.jsonl")
    assert "data_fingerprint" in launch("train", *toy_flags, f"--data={edited}", f"--workdir={toy_run}", status=2)


def test_a_loss_that_is_not_finite_stops_the_run(launch, toy_flags, tmp_path):
    message = launch("train", *toy_flags, f"--workdir={tmp_path}", "--learning_rate=1e30", status=2)
    assert "loss became nan" in message and not (tmp_path / "model").exists()
    assert read_finished_result(epath.Path(tmp_path), {"learning_rate": 0.02}) is None  # it may be used again


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--epoch=3", "Did you mean"),
        ("--dropout=1.5", "--dropout=1.5: "),
        ("--decoder=heavy", "--decoder=heavy: "),
        ("--recipe=woz_en_papr", 'Did you mean "woz_en_paper"'),
        ("--flagfile=missing.flags", "missing.flags"),
        ("--tracker=candidates", "belongs to --tracker=gsat"),
        ("stray", "is not a flag"),
    ],
)
def test_an_invalid_flag_ends_with_one_message(launch, toy_flags, tmp_path, flag, message):
    assert message in launch("train", *toy_flags, f"--workdir={tmp_path}/run", flag, status=2)
    assert not (tmp_path / "run").exists()


def test_a_flagfile_may_come_from_windows(tmp_path):
    (tmp_path / "a.flags").write_bytes("\ufeff# café\r\n\r\n--epochs=7 \r\n".encode())
    (tmp_path / "b.flags").write_text("--epochs=7", encoding="utf-16")
    options = flags.FlagValues()
    define_training_flags(options)
    parse_flags(options, ["--workdir=w", "--flagfile", f"{tmp_path}/a.flags"])
    assert options.epochs == 7
    with pytest.raises(InputError, match=r"b\.flags: .*Save the file as UTF-8"):
        parse_flags(options, [f"--flagfile={tmp_path}/b.flags"])


def test_labels_that_the_schema_mostly_lacks_are_rejected(launch, toy_data, tmp_path):
    data = shutil.copytree(toy_data, tmp_path / "data")
    slots = {"food": {"values": ["pizza"]}, "area": {"values": ["east"]}}
    (data / "schema.json").write_text(json.dumps({"slots": slots, "requestable": ["phone", "address"]}))
    assert 'area = "north"' in launch("train", f"--data={data}", f"--workdir={tmp_path}/run", status=2)


def test_the_saved_model_is_the_best_on_dev_after_best_from(launch, toy_flags, tmp_path, monkeypatch):
    build_predictor, evaluated_params = GsatModel.build_predictor, []

    def record_params(model, params, temperature):
        evaluated_params.append(np.array(params["decoders"]["none"]))
        return build_predictor(model, params, temperature)

    monkeypatch.setattr(GsatModel, "build_predictor", record_params)
    joint_goals = {2: 1.0, 10: 0.5}
    monkeypatch.setattr(
        loop,
        "evaluate",
        lambda *arguments: evaluate(*arguments) | {"joint_goal": joint_goals.get(len(evaluated_params), 0.0)},
    )
    launch("train", *toy_flags, f"--workdir={tmp_path}", "--best_from=0.5")
    saved = load_model(tmp_path / "model").params["decoders"]["none"]
    assert np.array_equal(saved, evaluated_params[9]) and not np.array_equal(saved, evaluated_params[13])


def test_the_best_model_survives_an_interruption_and_loads_with_its_temperature(
    launch, toy_flags, toy_data, tmp_path, monkeypatch
):
    joint_goals = iter([0.5, 1.0])

    def calibrate_to_ten(compute_metrics, baseline):
        save_active_runs()  # as the periodic save does in any run that takes a minute
        metrics = compute_metrics(10.0)
        assert baseline["joint_goal"] == 1
        assert metrics["brier_score"] != pytest.approx(baseline["brier_score"], abs=1e-4)
        return metrics | {"temperature": 10.0}

    monkeypatch.setattr(
        loop, "evaluate", lambda *arguments: evaluate(*arguments) | {"joint_goal": next(joint_goals, 0.0)}
    )
    monkeypatch.setattr(loop, "calibrate_temperature", calibrate_to_ten)
    run = [*toy_flags, f"--workdir={tmp_path}", "--epochs=4", "--best_from=0"]
    with interrupt_training(after_epochs=3):
        launch("train", *run, status=130)
    best = read_weights(tmp_path)
    result = json.loads(launch("train", *run))
    assert read_weights(tmp_path) == best
    loaded = json.loads(launch("evaluate", f"--model={tmp_path}/model", f"--data={toy_data}", "--split=dev"))
    assert loaded["brier_score"] == pytest.approx(result["brier_score"])


@pytest.mark.parametrize("tracker", ["gsat", "candidates", "published"])
def test_no_word_or_value_of_dev_or_test_reaches_the_model(launch, toy_data, tmp_path, monkeypatch, tracker):
    data, inputs = shutil.copytree(toy_data, tmp_path / "data"), {}
    for path in data / "dev.jsonl", data / "test.jsonl":
        path.write_text(path.read_text().replace("thai", "martian"))
    schema = json.loads((data / "schema.json").read_text())
    schema["slots"]["food"]["open"] = tracker != "gsat"
    (data / "schema.json").write_text(json.dumps(schema))

    def record_inputs(model, initial_params, training_config, dialogues, dev, workdir, template_dialogues, *_):
        inputs.update(
            training=repr([model.vocabulary, model.schema, *dialogues, *template_dialogues]), dev=repr(list(dev))
        )
        raise KeyboardInterrupt

    monkeypatch.setattr(experiment, "train_model", record_inputs)
    launch("train", f"--data={data}", f"--tracker={tracker}", f"--workdir={tmp_path}/run", status=130)
    assert "martian" in inputs["dev"] and "martian" not in inputs["training"]


@pytest.mark.parametrize(
    ("language", "user", "message"),
    [
        (None, "some {} food for the two of us", "uses the English templates"),
        (None, "wij willen graag {} eten vanavond", "do not look English"),
        ("nl", "wij willen graag {} eten vanavond", 'none for the language "nl"'),
        ("de", "wir möchten {} essen", None),
    ],
)
def test_the_language_selects_the_templates(launch, tmp_path, monkeypatch, language, user, message):
    (tmp_path / "schema.json").write_text(json.dumps({"language": language, "slots": {"food": {"values": ["thai"]}}}))
    turns = [{"user": user.format("thai"), "state": {"food": "thai"}}]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps({"id": str(n), "turns": turns}) + "\n" for n in range(4)))
    inputs = {}

    def record_inputs(model, initial_params, training_config, dialogues, dev, workdir, template_dialogues, *_):
        inputs.update(rate=model.config.template_rate, held_out=template_dialogues)
        raise KeyboardInterrupt

    monkeypatch.setattr(experiment, "train_model", record_inputs)
    log = launch("train", f"--data={tmp_path}", f"--workdir={tmp_path}/run", status=130)
    assert message in log if message else "templates" not in log
    assert bool(inputs["rate"]) == bool(inputs["held_out"]) == ("willen" not in user)


def test_help_lists_the_commands_own_flags(launch):
    text = launch("train", "--help")
    assert "--hidden_dim" in text and "--jax_" not in text and "--logtostderr" not in text


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_each_recipe_is_valid_and_is_overridden_by_explicit_flags(path, toy_data):
    options = flags.FlagValues()
    define_training_flags(options)
    parse_flags(options, [f"--recipe={path.stem}", f"--data={toy_data}", "--workdir=unused", "--epochs=987"])
    apply_recipe(options)
    assert build_plan(options, load_corpus(options).schema).training_config.epochs == 987 and options.dataset


def test_the_pretrained_recipe_trains_on_vector_files_and_then_needs_them_no_more(launch, toy_data, tmp_path):
    words, ngrams = tmp_path / "glove.txt", tmp_path / "ngrams.txt"
    words.write_text("thai 1 0 0\ngreek 0 1 0\nfood 0 0 1\n")
    ngrams.write_text("2gram-th 1 0\n2gram-or 0 1\n")
    arguments = [
        "--recipe=woz_en_paper_pretrained",
        f"--vectors={words},ngrams:{ngrams}",
        "--epochs=1",
        "--hidden_dim=4",
    ]
    result = json.loads(launch("train", *arguments, f"--data={toy_data}", f"--workdir={tmp_path}/run"))
    words.unlink(), ngrams.unlink()
    shapes = json.loads((tmp_path / "run/model/model.json").read_text())["shapes"]
    assert shapes["encoder/lstm/input/kernel"] == [3 + 2, 32] and not any("embedder" in name for name in shapes)
    evaluated = json.loads(launch("evaluate", f"--model={tmp_path}/run/model", f"--data={toy_data}", "--split=dev"))
    assert evaluated["brier_score"] == pytest.approx(result["brier_score"])


def test_a_sweep_resumes_summarizes_and_compares(launch, toy_run, toy_flags, tmp_path):
    shutil.copytree(toy_run, tmp_path / "a/seed_0")
    sweep = [*toy_flags, "--seeds=2", f"--workdir={tmp_path}/a"]
    joint_goals = json.loads(launch("sweep", *sweep))["joint_goal"]
    assert read_weights(tmp_path / "a/seed_0") == read_weights(toy_run) != read_weights(tmp_path / "a/seed_1")
    assert joint_goals["mean"] == pytest.approx((joint_goals["seeds"]["0"] + joint_goals["seeds"]["1"]) / 2)
    assert "would replace the input" in launch("sweep", *sweep, f"--against={tmp_path}/a", status=2)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    against = json.loads(launch("sweep", *sweep, f"--against={tmp_path}/b"))["joint_goal"]["against"]
    assert against == {"pairs": 2, "difference": 0, "p_value": 1}
    assert "no finished sweep" in launch("sweep", *sweep, "--split=test", f"--against={tmp_path}/a", status=2)


def test_a_workdir_takes_one_run_at_a_time(launch, toy_flags, tmp_path):
    with open_workdir(epath.Path(tmp_path), {"seed": 7}, ""):
        assert "another run is training" in launch("train", *toy_flags, f"--workdir={tmp_path}", status=2)
        assert json.loads((tmp_path / "run.json").read_text())["seed"] == 7
    with open_workdir(epath.Path(tmp_path), {"seed": 8}, ""):
        assert json.loads((tmp_path / "run.json").read_text())["seed"] == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num_processes=2", "--process_id=0"], "needs --coordinator=HOST:PORT"),
        (["--coordinator=127.0.0.1", "--num_processes=2", "--process_id=0"], "needs --coordinator=HOST:PORT"),
        (["--coordinator=127.0.0.1:1", "--num_processes=2"], "--process_id"),
        (["--coordinator=127.0.0.1:1", "--num_processes=2", "--process_id=2"], "counts from 0"),
    ],
)
def test_incomplete_job_flags_are_rejected_before_connecting(launch, monkeypatch, flags, message):
    monkeypatch.delattr("jax.distributed.initialize")
    assert message in launch("predict", "--model=rule", *flags, status=2)
