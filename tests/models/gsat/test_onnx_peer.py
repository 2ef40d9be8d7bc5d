"""The benchmark's ONNX graph, which shares no arithmetic with the product, gives the product's probabilities."""

import numpy as np
import pytest

from benchmarks.peers import variants
from benchmarks.peers.conversion import embed_turns, fold_weights
from benchmarks.peers.interleaved_timing import check_agreement
from benchmarks.peers.onnx_runtime import OnnxRuntime
from benchmarks.peers.reference_arrays import flatten_outputs, get_group_shapes, stack_turns
from gsat_jax import Act, Turn
from gsat_jax.models.gsat.predictor import NetworkRunner
from gsat_jax.models.gsat.token_cache import restore_turn_order
from gsat_jax.models.serialization import load_model

TURNS = [Turn("thai food in the north, and the phone"), Turn("grek", system_acts=(Act("request", "food"),)), Turn()]


def test_onnx_runtime_agrees_on_slots_of_two_widths(toy_run):
    model, params, _ = variants.resize_values(variants.resize_slots(load_model(toy_run / "model"), 8), 200)
    tokens = [model.featurizer.tokenize_turn(turn, turn.user) for turn in TURNS]
    runner = NetworkRunner(model.serving, model.featurizer, params, 1.3)
    calls = runner.build_calls(tokens)
    expected = restore_turn_order(calls, list(map(runner.run_call, calls)), len(model.output_layout.names))
    weights, embedded_turns = fold_weights(model, params, 1.3), embed_turns(model, params, tokens)
    assert len(weights.groups) == 2
    for count in 1, len(TURNS):
        job = OnnxRuntime(weights, thread_count=1, single=count == 1).build_job(
            stack_turns(embedded_turns[:count], get_group_shapes(weights))
        )
        np.testing.assert_allclose(flatten_outputs(weights, job()), expected[:count], atol=2e-5)


def test_disagreeing_outputs_raise_an_error():
    with pytest.raises(RuntimeError, match="disagree"):
        check_agreement({"jax": np.zeros(3), "reference": np.array([0, np.nan, 0])})
