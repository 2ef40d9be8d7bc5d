"""G-SAT's network, on untrained weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gsat_jax import Act, Schema, Turn
from gsat_jax.dialogue import Dialogue, Labels
from gsat_jax.kernels.dispatch import override_platform
from gsat_jax.models.gsat.config import GsatConfig
from gsat_jax.models.gsat.decoder import compute_slot_logits
from gsat_jax.models.gsat.features import MATCH_TYPE_COUNT, MATCHES_PER_TOKEN, VECTOR_COLUMN, TokenFeatures
from gsat_jax.models.gsat.model import GsatModel
from gsat_jax.models.gsat.network import SlotDecoder
from gsat_jax.models.gsat.output_layout import KEEP, REQUESTS
from gsat_jax.models.gsat.predictor import NetworkRunner
from gsat_jax.models.gsat.token_cache import restore_turn_order
from gsat_jax.nn.layers import apply_dropout, gather_tokens
from gsat_jax.nn.lstm import BiLSTM
from gsat_jax.runtime.randomness import create_key

PAPER = GsatConfig(
    embedding_dim=6, hidden_dim=4, spelling_dim=0, decoder="paper", matching=False, unlisted_rate=0, template_rate=0
)
DEFAULT = GsatConfig(embedding_dim=6, hidden_dim=4, spelling_dim=8)
SLOTS = {"food": {"values": ["thai", "north american", "greek"]}, "area": {"values": ["north"]}}
TURN = Turn("North american, and their phone", system_acts=(Act("request", "food"), Act("confirm", "area", "north")))


def build_model(config, slots=SLOTS):
    schema = Schema.load({"slots": slots, "requestable": ["phone", "post code"]})
    vocabulary = GsatModel.build_vocabulary(config, schema, [Dialogue("d", (TURN,), (Labels({}),))], 1)
    model, rng = GsatModel(config, schema, vocabulary, None), np.random.default_rng(0)
    shapes = jax.eval_shape(model.init_params, create_key(0))  # no weight is zero, so a misplaced bias is detected
    return model, jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)


def build_predict_function(model, params):
    token_weights, weights = model.serving.prepare_weights(params, 1.0)

    def predict_rows(rows):
        projected_rows = np.hstack([rows[:, :VECTOR_COLUMN], model.serving.project_tokens(token_weights, rows)])
        return np.asarray(jax.jit(model.serving.predict_turn)(weights, projected_rows))

    return predict_rows


def compute_rows(model, turn=TURN):
    return model.featurizer.compute_token_features(model.featurizer.tokenize_turn(turn, turn.user))


def compute_softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


def compute_sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_paper_model_matches_the_papers_equations():
    model, params = build_model(PAPER)
    table, lstm = params["embedder"]["table"]["embedding"], params["encoder"]["lstm"]

    def embed_text(text):
        return table[[model.vocabulary.words.index(word) + 2 for word in text.split()]]

    def run_lstm(inputs, direction):  # eq. 2-3
        kernel, bias = np.split(lstm["input"]["kernel"], 2, 1)[direction], np.split(lstm["input"]["bias"], 2)[direction]
        h, c, states = np.zeros(4), np.zeros(4), []
        for x in inputs:
            i, f, g, o = np.split(x @ kernel + h @ lstm["recurrent"][direction] + bias, 4)
            c = compute_sigmoid(f) * c + compute_sigmoid(i) * np.tanh(g)
            states.append(h := compute_sigmoid(o) * np.tanh(c))
        return np.array(states)

    inputs = embed_text("<s> request food confirm area = north </s> <s> north american , and their phone </s>")
    forward, backward = run_lstm(inputs, 0), run_lstm(inputs[::-1], 1)[::-1]
    h, h_last = np.hstack([forward, backward]), np.hstack([forward[-1], backward[0]])  # eq. 4-5
    actual = build_predict_function(model, params)(compute_rows(model))

    rows = {"food": ["dontcare", *SLOTS["food"]["values"]], "area": ["dontcare", "north"]}
    for index, (slot, values) in enumerate({**rows, REQUESTS: ["phone", "post code"]}.items()):
        w = jax.tree.map(lambda stacked: stacked[index], params["decoders"])  # noqa: B023
        z = (
            np.array([embed_text(value).sum(0) for value in values]) @ w["value"]["kernel"] + w["value"]["bias"]
        )  # eq. 6
        u = np.maximum(h_last @ w["query"]["kernel"] + w["query"]["bias"], 0)  # eq. 7
        w_c = np.vstack([w["energy_query"]["kernel"], w["energy_state"]["kernel"]])
        a = np.array([np.tanh(np.hstack([u, h_i]) @ w_c + w["energy_query"]["bias"]) @ w["energy"] for h_i in h])
        scores = z @ (compute_softmax(a) @ h)  # eq. 9-11, 13
        expected = (
            compute_sigmoid(scores) if slot == REQUESTS else compute_softmax(np.hstack([w["none"], scores]))
        )  # eq. 14, 12
        output_indices = [
            model.output_layout.get_output_index(slot, value)
            for value in (values if slot == REQUESTS else [KEEP, *values])
        ]
        np.testing.assert_allclose(actual[np.array(output_indices)], expected, atol=1e-5)


def test_lstm_matches_the_flax_cell_in_both_directions():
    inputs, mask = jax.random.normal(create_key(1), (7, 3)), jnp.arange(7) < 5
    (states, summary), variables = jax.jit(BiLSTM(4).init_with_output)(create_key(0), inputs, mask)
    params = variables["params"]
    for direction, order in enumerate([slice(0, 5), slice(4, None, -1)]):
        kernels = np.split(np.split(params["input"]["kernel"], 2, 1)[direction], 4, 1)
        recurrent = np.split(params["recurrent"][direction], 4, 1)
        cell = {f"i{gate}": {"kernel": kernel} for gate, kernel in zip("ifgo", kernels, strict=True)}
        cell |= {f"h{g}": {"kernel": kernel, "bias": np.zeros(4)} for g, kernel in zip("ifgo", recurrent, strict=True)}
        expected = nn.RNN(nn.LSTMCell(4)).apply({"params": {"cell": cell}}, inputs[order][None])[0]
        np.testing.assert_allclose(np.split(states, 2, 1)[direction][order], expected, atol=1e-5)
        np.testing.assert_allclose(np.split(summary, 2)[direction], expected[-1], atol=1e-5)
    assert not states[5:].any()


def test_custom_lstm_gradient_equals_autodiff():
    inputs, mask = jax.random.normal(create_key(1), (2, 7, 3)), jnp.arange(7)[None] < jnp.array([[5], [7]])
    variables = jax.jit(BiLSTM(4).init)(create_key(0), inputs[0], mask[0])

    def compute_loss(variables, inputs):
        return jnp.sin(1 + jax.vmap(BiLSTM(4).apply, (None, 0, 0))(variables, inputs, mask)[0]).sum()

    def compute_gradients(platform):
        with override_platform(platform):
            return jax.tree.leaves(jax.jit(jax.grad(compute_loss, (0, 1)))(variables, inputs))

    for actual, expected in zip(compute_gradients("cpu"), compute_gradients("tpu"), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def encode_test_turn(model, params):
    token_weights, weights = model.network.prepare_weights(params, 1.0, None)
    tokens = TokenFeatures.from_rows(jnp.array(compute_rows(model)))
    turn = model.network.encode_turn(weights, tokens, model.network.project_tokens(token_weights, tokens, None), None)
    return weights, turn, model.network.score_matches(weights, turn, tokens)


@pytest.mark.parametrize("config", [PAPER, DEFAULT])
def test_vmapped_decoder_equals_decoding_each_slot(config):
    model, params = build_model(config)
    weights, turn, match_logits = jax.jit(lambda params: encode_test_turn(model, params))(params)
    (group,) = model.output_layout.groups
    embedded = (
        np.random.default_rng(0)
        .normal(size=(len(group.decoder_indices), group.get_rows(match_logits).shape[1], 6))
        .astype("f")
    )
    (batched,) = jax.jit(model.network.decode_slots)(weights, turn, match_logits, None)
    for index, logits in enumerate(batched):
        slot_params = jax.tree.map(lambda stacked: stacked[index], params["decoders"])  # noqa: B023
        slot = SlotDecoder(config, model.network.encoder.output_dim).apply(
            {"params": slot_params}, embedded[index], group.get_rows(model.output_layout.valid)[index], None
        )
        unbatched = jax.jit(compute_slot_logits)(
            slot._replace(values=weights.groups[0].values[index]), turn, group.get_rows(match_logits)[index]
        )
        np.testing.assert_allclose(logits, unbatched, rtol=1e-4, atol=1e-4)


def test_match_adds_a_logit_in_every_slot_that_has_its_value():
    model, params = build_model(DEFAULT, {**SLOTS, "side": {"values": ["west", "north"]}})
    _, turn, match_logits = jax.jit(lambda params: encode_test_turn(model, params))(params)
    tokens, shared, layout = (
        TokenFeatures.from_rows(compute_rows(model)),
        params["encoder"]["trust"],
        model.output_layout,
    )
    expected = np.zeros(len(layout.names))
    for token, hit, output_index in np.ndindex(len(tokens.ids), MATCHES_PER_TOKEN, len(expected)):
        if tokens.value_ids[token, hit] == layout.value_ids[output_index] != 0:
            state, slot_params = (
                np.array(turn.states[token]),
                params["decoders"]["trust"]["kernel"][layout.decoder_indices[output_index]],
            )
            gate = 4 * (state @ shared["kernel"] + shared["bias"]) + state @ slot_params
            expected[output_index] += gate @ tokens.match_strengths[token, hit].reshape(MATCH_TYPE_COUNT)
    assert expected[layout.get_output_index("area", "north")] and expected[layout.get_output_index("side", "north")]
    np.testing.assert_allclose(match_logits, expected, atol=1e-4)


def assert_serving_equals_training(model, params):
    runner = NetworkRunner(model.serving, model.featurizer, params, 1.0)
    turns = [Turn("greek thai " * n) for n in (7, 0, 3)] * 12 + [TURN]
    tokens = [model.featurizer.tokenize_turn(turn, turn.user) for turn in turns]
    (logits,) = jax.jit(
        lambda rows: model.network.compute_logits(*model.network.prepare_weights(params, 1.0, None), rows, None)
    )(compute_rows(model))
    expected = np.concatenate(
        [*map(compute_softmax, np.array(logits[:-1])), compute_sigmoid(np.maximum(logits[-1], -50))]
    )
    unbatched = np.array([runner.predict_turn(each) for each in tokens])
    np.testing.assert_allclose(unbatched[-1], expected, atol=1e-5)
    calls = runner.build_calls(tokens)
    batched = restore_turn_order(calls, list(map(runner.run_call, calls)), len(expected))
    np.testing.assert_allclose(batched, unbatched, atol=1e-5)


@pytest.mark.parametrize("config", [PAPER, DEFAULT])
def test_single_and_bulk_serving_equal_the_unpadded_training_path(config):
    assert_serving_equals_training(*build_model(config))


@pytest.mark.parametrize("config", [PAPER, DEFAULT])
def test_decoder_has_as_many_operations_at_300_slots_as_at_4(config):
    def count_operations(count):
        model, params = build_model(config, {f"s{n}": {"values": ["a", "b", "c"][: 1 + n % 3]} for n in range(count)})
        weights, turn, match_logits = jax.eval_shape(lambda: encode_test_turn(model, params))
        return jax.jit(model.network.decode_slots).lower(weights, turn, match_logits, None).as_text("hlo").count(" = ")

    assert count_operations(300) == count_operations(4) > 20


def test_one_large_slot_neither_pads_nor_changes_the_others():
    model, params = build_model(PAPER, {**SLOTS, "street": {"values": [f"street {n}" for n in range(2000)]}})
    assert len(model.output_layout.names) < 2050
    smaller_model = GsatModel(PAPER, Schema.load({"slots": SLOTS}), model.vocabulary, None)
    rows = compute_rows(model)
    with_street, without = (
        build_predict_function(model, params)(rows),
        build_predict_function(smaller_model, params)(rows),
    )
    for name in [("food", "thai"), ("area", "north"), ("area", KEEP)]:
        assert with_street[model.output_layout.get_output_index(*name)] == pytest.approx(
            without[smaller_model.output_layout.get_output_index(*name)], abs=1e-5
        )
    street = np.array(
        [output_index for (slot, _), output_index in model.output_layout.indices_by_name.items() if slot == "street"]
    )
    assert with_street[street].sum() == pytest.approx(1, abs=1e-4)


def test_new_values_change_no_score_of_an_unrelated_slot():
    model, params = build_model(DEFAULT)
    slots = {**SLOTS, "food": {"values": [*SLOTS["food"]["values"], "zzz", "qqq"]}}
    schema = Schema.load({"slots": slots, "requestable": ["phone", "post code"]})
    larger_model, turn = (
        GsatModel(DEFAULT, schema, model.vocabulary, None),
        Turn("north", system_acts=(Act("request", "phone"),)),
    )
    before, after = (
        build_predict_function(m, params)(compute_rows(m, turn))[m.output_layout.get_output_index("area", "north")]
        for m in (model, larger_model)
    )
    assert np.log(after / (1 - after)) == pytest.approx(np.log(before / (1 - before)), abs=1e-3)


def test_dropout_matches_its_rate_and_related_keys_are_independent():
    key = create_key(0)
    keys = [key, create_key(1), *jax.random.split(key, 3), *(jax.random.fold_in(key, n) for n in range(3))]
    kept = np.array([apply_dropout(jnp.ones(50_000), 0.25, key) for key in keys])
    np.testing.assert_allclose((kept == 0).mean(axis=1), 0.25, atol=0.01)
    np.testing.assert_allclose(kept.mean(axis=1), 1, atol=0.02)
    shifted = np.vstack([kept, np.roll(kept, 1, axis=1)])
    np.testing.assert_allclose(np.corrcoef(shifted), np.eye(len(shifted)), atol=0.025)


class PoolingEncoder(nn.Module):
    """A second `Encoder`, whose parameter paths and widths differ from the LSTM's."""

    hidden_dim: int
    parameter_name, is_single_threaded = "pooling", True
    output_dim = projection_dim = property(lambda self: self.hidden_dim + 1)

    def setup(self):
        self.projection, self.output = nn.Dense(self.projection_dim), nn.Dense(self.output_dim)

    def __call__(self, inputs, mask, *, skip_padding=False):
        return self.encode_projections(self.project_tokens(inputs), mask)

    def project_tokens(self, inputs):
        return self.projection(inputs)

    def encode_projections(self, projections, mask):
        projections = gather_tokens(projections, mask.shape[-1]) if callable(projections) else projections
        states = jnp.tanh(self.output(projections)) * mask[..., None]
        return states, states.sum(axis=-2)


def test_encoder_protocol_is_enough_to_train_and_serve(monkeypatch):
    monkeypatch.setattr("gsat_jax.models.encoders.BiLSTM", PoolingEncoder)
    model, params = build_model(DEFAULT)
    assert set(params["encoder"]) == {"pooling", "trust"}
    assert_serving_equals_training(model, params)
