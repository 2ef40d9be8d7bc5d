"""The forward pass as a minimal ONNX graph, built node by node."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.peers.reference_arrays import Batch, FoldedWeights


class OnnxRuntime:
    """An inference session. `single` selects a graph for one turn, which needs no mask and no transposes."""

    def __init__(self, weights: FoldedWeights, *, thread_count: int, single: bool) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        self._session = onnxruntime.InferenceSession(_build_model(weights, single), options)

    def build_job(self, batch: Batch) -> Callable[[], list[np.ndarray]]:
        """Returns a function that runs `batch`."""
        inputs = {"embedded": batch.embedded, "lengths": batch.lengths, "padding": batch.padding}
        for index, matches in enumerate(batch.matches):
            inputs |= {f"{name}{index}": array for name, array in matches._asdict().items()}
        feed = {node.name: inputs[node.name] for node in self._session.get_inputs()}
        return functools.partial(self._session.run, [output.name for output in self._session.get_outputs()], feed)


class _Graph:
    """Collects nodes. An operand is the name of a value, or else a constant."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.inputs: list[Any] = []
        self.constants: list[Any] = []

    def add_input(self, name: str, element_type: int, *shape: int | str) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def __call__(self, operator: str, *operands: Any, output_count: int = 1, **attributes: Any) -> Any:
        names = [f"{operator}{len(self.nodes)}.{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(operator, list(map(self._get_operand_name, operands)), names, **attributes))
        return names[0] if output_count == 1 else names

    def _get_operand_name(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        self.constants.append(numpy_helper.from_array(np.array(operand, order="C"), f"constant{len(self.constants)}"))
        return self.constants[-1].name


def _build_model(weights: FoldedWeights, single: bool) -> bytes:
    op, hidden = _Graph(), weights.recurrent.shape[-1]
    turns: int | str = 1 if single else "turn"

    def move_batch_first(value: str, order: list[int], shape: list[int], single_shape: list[int]) -> str:
        return (
            op("Reshape", value, single_shape) if single else op("Reshape", op("Transpose", value, perm=order), shape)
        )

    def reorder_gates(gates: np.ndarray) -> np.ndarray:
        return np.concatenate([np.split(gates, 4, axis=1)[gate] for gate in (0, 3, 1, 2)], axis=1)

    embedded = op.add_input("embedded", TensorProto.FLOAT, "token", turns, weights.input.shape[-1])
    lengths = "" if single else op.add_input("lengths", TensorProto.INT32, turns)
    padding = "" if single else op.add_input("padding", TensorProto.FLOAT, turns, 1, "token")
    bias = np.hstack([reorder_gates(weights.input_bias), np.zeros_like(weights.input_bias)])
    lstm = (embedded, reorder_gates(weights.input), reorder_gates(weights.recurrent), bias, lengths)
    states, last = op("LSTM", *lstm, output_count=2, hidden_size=hidden, direction="bidirectional")
    states = move_batch_first(states, [2, 0, 1, 3], [0, 0, 2 * hidden], [-1, 2 * hidden])
    summary = move_batch_first(last, [1, 0, 2], [0, 2 * hidden], [1, 2 * hidden])
    if weights.gate_kernel is not None and weights.gate_bias is not None:
        type_count = len(weights.gate_bias) // sum(len(group.values) for group in weights.groups)
        flat = states if single else op("Reshape", states, [-1, 2 * hidden])
        gate_kernel = op("Reshape", op("Gemm", flat, weights.gate_kernel, weights.gate_bias), [-1, type_count])

    informed, requested = [], []
    for index, group in enumerate(weights.groups):
        slots, dim, width = group.values.shape
        queries = op("Relu", op("Gemm", summary, group.query, group.query_bias))
        queries = op("Reshape", queries, [slots, dim] if single else [-1, slots, dim])
        energies = op("MatMul", queries, op("Transpose", states, perm=[1, 0] if single else [0, 2, 1]))
        contexts = op("MatMul", op("Softmax", energies if single else op("Add", energies, padding)), states)
        contexts = op("Reshape", contexts, [slots, 1, dim]) if single else op("Transpose", contexts, perm=[1, 0, 2])
        logits = op("Add", op("MatMul", contexts, group.values), group.offsets)
        if weights.gate_kernel is not None:
            gate_indices, output_indices = (
                op.add_input(f"{name}{index}", TensorProto.INT64, f"match{index}")
                for name in ("gate_indices", "output_indices")
            )
            strengths = op.add_input(f"strengths{index}", TensorProto.FLOAT, f"match{index}", type_count)
            match_logits = op(
                "ReduceSum", op("Mul", op("Gather", gate_kernel, gate_indices), strengths), [1], keepdims=0
            )
            logits = op("ScatterElements", op("Reshape", logits, [-1]), output_indices, match_logits, reduction="add")
            logits = op("Reshape", logits, [slots, -1, width])
        informed.append(op("Softmax", logits))
        if group.requests_index is not None:
            requested.append(op("Sigmoid", op("Gather", logits, group.requests_index)))

    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in informed + requested]
    graph = helper.make_graph(op.nodes, "gsat", op.inputs, outputs, op.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10).SerializeToString()
