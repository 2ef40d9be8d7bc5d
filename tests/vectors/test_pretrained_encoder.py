"""`--encoder=transformer`, from reading a tiny random BERT to training and serving both trackers with it."""

import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from gsat_jax import InputError, Schema, State, Tracker, Turn
from gsat_jax.dialogue import Dialogue, Labels
from gsat_jax.kernels.dispatch import override_platform, use_full_precision
from gsat_jax.models.candidates.features import unpack_inputs
from gsat_jax.models.candidates.shapes import select_shape
from gsat_jax.models.encoders import get_default_config, get_default_training_config
from gsat_jax.models.gsat.features import VECTOR_COLUMN
from gsat_jax.models.registry import MODELS
from gsat_jax.models.serialization import TrainedModel, load_model, save_model
from gsat_jax.nn.bert import apply_bert
from gsat_jax.nn.transformer import Transformer, apply_in_windows
from gsat_jax.profiling.targets import compile_for_target
from gsat_jax.runtime.randomness import create_key
from gsat_jax.training import loop
from gsat_jax.training.batching import iterate_batches
from gsat_jax.training.step import init_train_state, train_step
from gsat_jax.vectors import Vectors, sources
from gsat_jax.vectors.sources import read_encoder, read_vectors

from .test_distillation import run_reference_bert

SCHEMA = Schema.load({"slots": {"food": {"values": ["thai", "greek"], "description": "cheap food"}}})
WORD_EMBEDDINGS, POSITIONS = (f"embeddings.{name}_embeddings.weight" for name in ("word", "position"))
DISTILBERT_NAMES = {
    "^encoder": "transformer",
    "self.query": "q_lin",
    "self.key": "k_lin",
    "self.value": "v_lin",
    "attention.output.dense": "attention.out_lin",
    "attention.output.LayerNorm": "sa_layer_norm",
    "intermediate.dense": "ffn.lin1",
    "output.dense": "ffn.lin2",
    "output.LayerNorm": "output_layer_norm",
}


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def build_model(tracker, encoder_directory, tables=()):
    config = MODELS[tracker].Config(encoder="transformer", encoder_layers=2, embedding_dim=4, hidden_dim=4)
    vocabulary = MODELS[tracker].build_vocabulary(config, SCHEMA, [Dialogue("d", (Turn("thai"),), (Labels({}),))], 1)
    return MODELS[tracker](config, SCHEMA, vocabulary, Vectors(tables, read_encoder(str(encoder_directory), 2, [])))


def create_random_params(model):
    rng, shapes = np.random.default_rng(0), jax.eval_shape(model.init_params, create_key(0))
    return jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32), shapes)


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "xlm-roberta"])
def test_each_model_type_matches_the_equations(encoder_directory, checkpoint, piece_ids, model_type):
    states = run_reference_bert(checkpoint, [piece_ids[piece] for piece in ("[CLS]", "Cheap", "food", "?", "[SEP]")])
    config = {"model_type": model_type, "num_hidden_layers": 2, "num_attention_heads": 2}
    if model_type == "distilbert":
        config = {"model_type": model_type, "n_layers": 2, "n_heads": 2, "activation": "gelu"}
        checkpoint[POSITIONS] += checkpoint.pop("embeddings.token_type_embeddings.weight")[:1]
        for pattern, replacement in DISTILBERT_NAMES.items():
            checkpoint = {re.sub(pattern, replacement, name): array for name, array in checkpoint.items()}
    elif model_type != "bert":
        checkpoint[POSITIONS] = np.pad(checkpoint[POSITIONS], ((2, 0), (0, 0)))
    prefixed = {f"{model_type.removeprefix('xlm-')}.{name}": array for name, array in checkpoint.items()}
    safetensors.numpy.save_file(prefixed, encoder_directory / "model.safetensors")
    (encoder_directory / "config.json").write_text(json.dumps(config))
    actual, _ = read_encoder(str(encoder_directory), 2, []).encode_texts(["Cheap food?", "thai " * 50])
    np.testing.assert_allclose(actual, states / np.linalg.norm(states), atol=2e-3)


def test_a_word_is_the_scaled_sum_of_its_pieces(encoder_directory, checkpoint, piece_ids):
    encoder = read_encoder(str(encoder_directory), 1, [])
    for word, pieces in {"Cheap": ["Cheap"], "pricey": ["price", "##y"], "zzz": ["[UNK]"]}.items():
        rows = checkpoint[WORD_EMBEDDINGS][[piece_ids[piece] for piece in pieces]]
        np.testing.assert_allclose(encoder.embed_word(word), rows.sum(0) / len(rows) ** 0.5, atol=1e-3)
    assert not any(name.startswith("layer1") for name in encoder.bert.weights)


def test_sentencepiece_words_have_a_start_marker_and_other_scripts_are_pruned(
    encoder_directory, checkpoint, monkeypatch
):
    monkeypatch.setattr(sources, "_MAX_UNPRUNED_PIECE_COUNT", 4)
    pieces = ["<pad>", "<unk>", "[CLS]", "[SEP]", "▁", "▁щи", "▁Preis", "Preis", ","]
    update_json(
        encoder_directory / "tokenizer.json",
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        model={"type": "Unigram", "unk_id": 1, "vocab": [[piece, -1.0] for piece in pieces]},
    )
    latin, both = (read_encoder(str(encoder_directory), 1, words) for words in ([], ["щи"]))
    actual = [latin.embed_word("Preis"), latin.embed_word(","), both.embed_word("щи"), latin.start_embedding]
    np.testing.assert_allclose(actual, checkpoint[WORD_EMBEDDINGS][[6, 8, 5, 2]], atol=1e-3)
    assert "▁щи" not in latin.index.pieces and np.isfinite(latin.embed_word("щи")).all()


def test_byte_level_words_have_a_start_marker(encoder_directory, checkpoint):
    vocabulary = {piece: index for index, piece in enumerate(["Ġ", "A", "[CLS]", "[SEP]", "ĠA", ","])}
    update_json(
        encoder_directory / "tokenizer.json",
        pre_tokenizer={"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
        model={"type": "BPE", "vocab": vocabulary, "merges": [["Ġ", "A"]]},
    )
    encoder = read_encoder(str(encoder_directory), 1, [])
    actual = [encoder.embed_word("A"), encoder.embed_word(",")]
    np.testing.assert_allclose(actual, checkpoint[WORD_EMBEDDINGS][[4, 5]], atol=1e-3)


@pytest.mark.parametrize(
    ("change", "layer_count", "message"),
    [({"model_type": "mpnet"}, 1, 'model_type is "mpnet"'), ({}, 3, "--encoder_layers is 3, but the model has 2")],
)
def test_an_unsupported_model_is_rejected(encoder_directory, change, layer_count, message):
    update_json(encoder_directory / "config.json", **change)
    with pytest.raises(InputError, match=message):
        read_encoder(str(encoder_directory), layer_count, [])


def test_transformer_flags_require_the_transformer(launch, toy_data, tmp_path):
    error = launch("train", f"--data={toy_data}", f"--workdir={tmp_path}", "--encoder_layers=2", status=2)
    assert "--encoder_layers=2 requires --encoder=transformer" in error


def test_the_transformer_has_its_own_defaults():
    lstm, transformer = (get_default_config(MODELS["candidates"], encoder) for encoder in (None, "transformer"))
    assert lstm.babble_rate > transformer.babble_rate == 0
    assert get_default_training_config(MODELS["candidates"], transformer).batch_size == 16


@pytest.mark.parametrize("length", [15, 45])
def test_initial_parameters_are_pretrained_and_padding_changes_nothing(encoder_directory, length):
    bert = read_encoder(str(encoder_directory), 1, []).bert
    encoder, inputs = Transformer(bert, 4), np.random.default_rng(0).normal(size=(70, 3 + bert.dim)).astype(np.float32)
    variables = jax.jit(encoder.init)(create_key(0), inputs[:2], np.ones(2, bool))
    jax.tree.map(np.testing.assert_array_equal, variables["params"]["bert"], bert.weights)
    expected_states, expected_summary = jax.jit(encoder.apply)(variables, inputs[:length], np.ones(length, bool))
    states, summary = jax.jit(encoder.apply)(variables, inputs, np.arange(len(inputs)) < length)
    np.testing.assert_allclose(states, np.pad(expected_states, ((0, len(inputs) - length), (0, 0))), atol=1e-5)
    np.testing.assert_allclose(summary, expected_summary, atol=1e-5)


@pytest.mark.slow
def test_accelerators_multiply_in_bfloat16_unless_full_precision_is_requested(encoder_directory):
    bert, mask = read_encoder(str(encoder_directory), 1, []).bert, np.arange(12) < 9
    embeddings, targets = np.random.default_rng(0).normal(size=(2, len(mask), bert.dim)).astype(np.float32)
    weights = {name: array.astype(np.float32) for name, array in bert.weights.items()}

    @jax.jit
    @jax.grad
    def compute_gradients(weights):
        return (apply_bert(bert.config, weights, embeddings, mask) * targets).sum(where=mask[:, None])

    with override_platform("cpu"), jax.default_device("cpu"):
        expected = np.hstack(list(map(np.ravel, compute_gradients(weights).values())))
        assert "bf16" not in str(compute_gradients.trace(weights).jaxpr)
    with override_platform("gpu"):
        actual = np.hstack(list(map(np.ravel, compute_gradients(weights).values())))
        assert "bf16" in str(compute_gradients.trace(weights).jaxpr) and actual.dtype == np.float32
        with use_full_precision():
            assert "bf16" not in str(compute_gradients.trace(weights).jaxpr)
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize("tracker_name", ["gsat", "candidates"])
def test_the_training_step_lowers_for_a_tpu_with_float32_state(encoder_directory, tracker_name):
    model, key = build_model(tracker_name, encoder_directory), create_key(0)
    examples = model.build_examples([Dialogue("d", (Turn("thai"),), (Labels({}),))])
    batch = next(iterate_batches(model, examples, 2, np.random.default_rng(0)))
    state = init_train_state.eval_shape(model, key)
    arguments = (model, model.default_training_config, state, batch, np.float32(0.5), key)
    stablehlo = compile_for_target("tpu", train_step, arguments).stablehlo
    assert re.search(r"stablehlo\.dot_general.*xbf16>, tensor", stablehlo)
    assert "bf16" not in re.search(r"func.func public @main.*", stablehlo)[0]


def test_each_token_comes_from_a_window_with_context_on_both_sides():
    def describe_window(indices, mask, _):
        return jnp.hstack([indices[:, :1], jnp.full((16, 1), indices[0, 0]), jnp.full((16, 1), indices[-1, 0])])

    indices = np.arange(100.0, dtype=np.float32)[:, None].repeat(3, axis=1)
    encode = jax.jit(lambda mask: apply_in_windows(describe_window, 16, indices, mask, indices))
    for length in range(1, 101):
        own, first, last = np.asarray(encode(np.arange(100) < length))[:length].T
        np.testing.assert_array_equal(own, np.arange(length))
        assert (first <= np.maximum(own - 2, 0)).all() and (last >= np.minimum(own + 2, length - 1)).all()


def test_gsat_reads_the_typed_case_and_matches_the_folded_word(encoder_directory):
    model, text = build_model("gsat", encoder_directory), "Cheap Thai… straße"
    encoder, featurizer = model.vectors.encoder, model.featurizer
    rows, folded_rows = (
        featurizer.compute_token_features(featurizer.tokenize_turn(Turn(user), user)) for user in (text, text.upper())
    )
    markers = [encoder.start_embedding, encoder.separator_embedding]
    words = map(encoder.embed_word, ["Cheap", "Thai", ".", ".", ".", "straße"])
    np.testing.assert_array_equal(rows[:, VECTOR_COLUMN:], [*markers, markers[0], *words, markers[1]])
    np.testing.assert_array_equal(folded_rows[3, VECTOR_COLUMN:], encoder.embed_word("cheap"))
    np.testing.assert_array_equal(rows[:, :VECTOR_COLUMN], folded_rows[:, :VECTOR_COLUMN])


def test_the_candidate_tracker_reads_the_typed_case_beside_static_vectors(encoder_directory):
    vectors = read_vectors([str(encoder_directory)], ["cheap"])
    model, turn = build_model("candidates", encoder_directory, vectors.tables), Turn("Cheap food", system="cheap")
    parsed_turn, (frame,) = model.generator.parse_turn(State(), turn), model.schema_index.get_frames(turn)
    inputs = model.featurizer.featurize(State(), parsed_turn, frame, select_shape(model.shapes.all, parsed_turn, frame))
    tokens, encoder = unpack_inputs(inputs).tokens, model.vectors.encoder
    expected = [encoder.start_embedding, encoder.embed_word("cheap"), encoder.separator_embedding]
    np.testing.assert_array_equal(tokens.input_embeddings[:4], [*expected, encoder.embed_word("Cheap")])
    np.testing.assert_allclose(tokens.frozen[[1, 3]], vectors.embed(["cheap", "cheap"]), atol=1e-6)


def test_a_span_has_a_final_period_only_if_its_label_does(encoder_directory):
    generator = build_model("candidates", encoder_directory).generator
    turn_text = generator.parse_turn(State(), Turn("call Acme Inc. today")).turn_text
    for label in ("Acme Inc.", "Acme Inc"):
        assert [turn_text.get_text(*span) for span in turn_text.find_user_spans(label)] == [label]


@pytest.mark.parametrize("tracker_name", ["gsat", pytest.param("candidates", marks=pytest.mark.slow)])
def test_a_saved_model_needs_no_source_and_takes_a_new_schema(encoder_directory, tmp_path, tracker_name):
    model = build_model(tracker_name, encoder_directory)
    params, turn = create_random_params(model), Turn("Cheap thai food")
    expected = model.build_predictor(params, 1.0).attention(State(), turn)
    save_model(TrainedModel(model, params), tmp_path / "model")
    shutil.rmtree(encoder_directory)
    loaded = load_model(tmp_path / "model")
    assert loaded.model.build_predictor(loaded.params, 1.0).attention(State(), turn) == expected
    assert expected.words == ("Cheap", "thai", "food")
    if tracker_name == "candidates":
        schema = Schema.load({"slots": {"price": {"values": ["thai", "greek"], "description": "north"}}})
        predictor = load_model(tmp_path / "model", schema).model.build_predictor(params, 1.0)
        assert predictor.attention(State(), turn).weights["price"] != expected.weights["food"]


@pytest.fixture
def training_flags(toy_data, encoder_directory):
    encoder_flags = ["--encoder=transformer", f"--encoder_model={encoder_directory}", "--encoder_layers=1"]
    return [
        f"--data={toy_data}",
        "--epochs=2",
        "--template_rate=0",
        "--embedding_dim=8",
        "--hidden_dim=8",
        *encoder_flags,
    ]


def assert_encoder_is_fine_tuned(model_directory):
    model, params, _ = load_model(model_directory)
    trained = params.get("encoder", params)["transformer"]["bert"]["layer0_qkv_weight"]
    assert 0 < np.abs(trained - model.vectors.encoder.bert.weights["layer0_qkv_weight"]).max() < 0.01


@pytest.mark.slow
def test_the_candidate_tracker_fine_tunes_the_pretrained_weights(launch, training_flags, tmp_path):
    launch("train", *training_flags, "--tracker=candidates", "--worker_count=2", f"--workdir={tmp_path}/run")
    assert_encoder_is_fine_tuned(tmp_path / "run/model")


@pytest.mark.slow
def test_training_resumes_and_fine_tunes_without_the_source(
    launch, toy_data, training_flags, encoder_directory, tmp_path, monkeypatch
):
    def interrupt_training(*_):
        raise RuntimeError("interrupted")

    flags = [*training_flags, "--splice_rate=0", "--reword_rate=0"]
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="interrupted"):
        patch.setattr(loop, "calibrate_temperature", interrupt_training)
        launch("train", *flags, f"--workdir={tmp_path}/run")
    shutil.rmtree(encoder_directory)
    assert "joint_goal" in launch("train", f"--flagfile={tmp_path}/run/run.flags", f"--workdir={tmp_path}/run")
    assert_encoder_is_fine_tuned(tmp_path / "run/model")

    launch("train", f"--data={toy_data}", f"--init={tmp_path}/run/model", "--epochs=1", f"--workdir={tmp_path}/tuned")
    tracker = Tracker.load(tmp_path / "tuned/model")
    dialogue = [Turn("thai please"), Turn("the north " * 15)]  # the second turn is longer than a window
    state = tracker.start()
    for turn, expected in zip(dialogue, next(tracker.track([dialogue])), strict=True):
        state = tracker.update(state, turn.user)
        assert state.values == expected.values


def test_the_products_for_one_sequence_give_the_same_states(encoder_directory):
    bert, mask = read_encoder(str(encoder_directory), 1, []).bert, np.arange(12) < 9
    embeddings = np.random.default_rng(0).normal(size=(len(mask), bert.dim)).astype(np.float32)
    encode = jax.jit(apply_bert, static_argnames=("config", "is_unbatched"))
    expected, actual = (
        encode(bert.config, bert.weights, embeddings, mask, is_unbatched=flag) for flag in (False, True)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
