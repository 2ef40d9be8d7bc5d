"""BERT's forward pass (Devlin et al. 2019), and the conversion of Hugging Face checkpoints to its weights."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jaxtyping import Array, Bool, Float

from gsat_jax.errors import InputError
from gsat_jax.io.files import Arrays
from gsat_jax.io.records import convert_to_type
from gsat_jax.kernels.dispatch import should_multiply_weights_first, should_use_bfloat16, use_full_precision
from gsat_jax.runtime.padding import MASKED_LOGIT, AnyArray

MAX_WINDOW_LENGTH = 256
"""The number of position embeddings that are kept. Attention's cost is quadratic in it."""
MODEL_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta")

_ROBERTA_POSITION_OFFSET = 2  # its positions start after the padding id, which is 1
_DISTILBERT_FIELDS = {"n_layers": "num_hidden_layers", "n_heads": "num_attention_heads", "activation": "hidden_act"}
# A checkpoint with a task's head has a prefix, an old one has other names for LayerNorm's weights, and so on.
_NAME_SUBSTITUTIONS = {
    r"^(bert|distilbert|roberta)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^transformer\.": "encoder.",
    "q_lin": "self.query",
    "k_lin": "self.key",
    "v_lin": "self.value",
    "out_lin": "output.dense",
    "sa_layer_norm": "attention.output.LayerNorm",
    r"ffn\.lin1": "intermediate.dense",
    r"ffn\.lin2": "output.dense",
    "output_layer_norm": "output.LayerNorm",
}


class BertConfig(msgspec.Struct, frozen=True):
    """The fields of `config.json` that the forward pass needs."""

    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1)]
    num_attention_heads: Annotated[int, msgspec.Meta(ge=1)]
    layer_norm_eps: float = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"

    def __post_init__(self) -> None:
        if (self.hidden_act, self.position_embedding_type) != ("gelu", "absolute"):
            raise InputError(
                'only BERT with the "gelu" activation and "absolute" positions is supported, but hidden_act is '
                f'"{self.hidden_act}" and position_embedding_type is "{self.position_embedding_type}".'
            )


@dataclasses.dataclass(frozen=True, eq=False)
class Bert:
    """A pretrained model without its word embeddings. Each kernel of `weights` has the shape (output, input)."""

    config: BertConfig
    weights: Arrays

    @property
    def dim(self) -> int:
        """The width of an embedding and of a state."""
        return self.weights["positions"].shape[1]

    @property
    def window_length(self) -> int:
        """The maximum length of a sequence."""
        return len(self.weights["positions"])


def parse_config(fields: Mapping[str, Any]) -> BertConfig:
    """Returns the `fields` of a `config.json`. Raises `InputError` for a model type outside `MODEL_TYPES`."""
    if (model_type := fields.get("model_type")) not in MODEL_TYPES:
        raise InputError(f'the model_type is "{model_type}", but only {", ".join(MODEL_TYPES)} are supported.')
    return convert_to_type({_DISTILBERT_FIELDS.get(name, name): value for name, value in fields.items()}, BertConfig)


def convert_checkpoint(
    config: BertConfig, checkpoint: Arrays, model_type: str = "bert"
) -> tuple[Float[np.ndarray, "piece dim"], Bert]:
    """Returns the word embeddings of `checkpoint`, and its first `config.num_hidden_layers` layers."""
    arrays = {_normalize_name(name): array for name, array in checkpoint.items()}

    def get_array(name: str) -> np.ndarray:
        if name not in arrays:
            raise InputError(f"model.safetensors has no array '{name}', which config.json requires.")
        return arrays[name].astype(np.float32, copy=False)

    def add_module(name: str, *sources: str) -> None:
        weights[f"{name}_weight"] = np.concatenate([get_array(f"{source}.weight") for source in sources])
        weights[f"{name}_bias"] = np.hstack([get_array(f"{source}.bias") for source in sources])

    offset = _ROBERTA_POSITION_OFFSET if model_type.endswith("roberta") else 0
    positions = get_array("embeddings.position_embeddings.weight")[offset : offset + MAX_WINDOW_LENGTH]
    if model_type != "distilbert":
        positions = positions + get_array("embeddings.token_type_embeddings.weight")[:1]
    weights = {"positions": positions}
    add_module("embedding_norm", "embeddings.LayerNorm")
    for index in range(config.num_hidden_layers):
        layer, source = f"layer{index}", f"encoder.layer.{index}"
        add_module(f"{layer}_qkv", *(f"{source}.attention.self.{role}" for role in ("query", "key", "value")))
        add_module(f"{layer}_attention", f"{source}.attention.output.dense")
        add_module(f"{layer}_attention_norm", f"{source}.attention.output.LayerNorm")
        add_module(f"{layer}_intermediate", f"{source}.intermediate.dense")
        add_module(f"{layer}_output", f"{source}.output.dense")
        add_module(f"{layer}_output_norm", f"{source}.output.LayerNorm")
    return get_array("embeddings.word_embeddings.weight"), Bert(config, weights)


def apply_bert(
    config: BertConfig,
    weights: Mapping[str, AnyArray],
    embeddings: Float[Array, "token dim"],
    mask: Bool[Array, " token"],
    features: Float[Array, "token dim"] | float = 0.0,
    *,
    is_unbatched: bool = False,
) -> Float[Array, "token dim"]:
    """Returns the last layer's states for word `embeddings`. `features` are added to the first layer's input.

    Only matrix products may be in bfloat16. The residual stream, layer norms and softmax are always in float32.
    `is_unbatched` selects products that are faster for one sequence without gradients.
    """
    matmul_dtype = jnp.bfloat16 if should_use_bfloat16() else jnp.float32

    def apply_dense(name: str, inputs: Array) -> Array:
        inputs, kernel = inputs.astype(matmul_dtype), weights[f"{name}_weight"].astype(matmul_dtype)
        if is_unbatched and should_multiply_weights_first():  # without the barriers, XLA would undo the transposes
            product = jax.lax.optimization_barrier(kernel @ jax.lax.optimization_barrier(inputs.T)).T
        else:
            product = jnp.inner(inputs, kernel)
        return product.astype(jnp.float32) + weights[f"{name}_bias"][None]

    def apply_layer_norm(name: str, inputs: Array) -> Array:
        standardized = jax.nn.standardize(inputs, epsilon=config.layer_norm_eps)
        return standardized * weights[f"{name}_weight"][None] + weights[f"{name}_bias"][None]

    def apply_self_attention(name: str, states: Array) -> Array:
        by_head = apply_dense(name, states).reshape(len(states), 3, config.num_attention_heads, -1)
        if matmul_dtype == jnp.bfloat16:
            query, key, value = jnp.unstack(by_head.astype(matmul_dtype), axis=1)
            return jax.nn.dot_product_attention(query, key, value, mask=mask[None, None]).reshape(states.shape)
        query, key, value = jnp.unstack(by_head.transpose(1, 2, 0, 3))
        logits = jnp.einsum("hqd,hkd->hqk", query, key) * query.shape[-1] ** -0.5
        attention = jax.nn.softmax(jnp.where(mask[None, None], logits, MASKED_LOGIT))
        return (attention @ value).swapaxes(0, 1).reshape(states.shape)

    states = apply_layer_norm("embedding_norm", embeddings + weights["positions"][: len(embeddings)]) + features
    for layer in (f"layer{index}" for index in range(config.num_hidden_layers)):
        attended = apply_dense(f"{layer}_attention", apply_self_attention(f"{layer}_qkv", states))
        states = apply_layer_norm(f"{layer}_attention_norm", states + attended)
        intermediate = apply_dense(f"{layer}_intermediate", states)
        intermediate *= 0.5 + 0.5 * jax.lax.erf(intermediate * 0.5**0.5)  # GELU; `jax.nn.gelu` uses the slower erfc
        states = apply_layer_norm(f"{layer}_output_norm", states + apply_dense(f"{layer}_output", intermediate))
    return states


def iterate_mean_states(
    bert: Bert, batches: Iterator[Sequence[Float[np.ndarray, "_token dim"]]], length_multiple: int = 1
) -> Iterator[Float[np.ndarray, "sequence dim"]]:
    """Yields, for each of `batches` of word embeddings, the mean of each sequence's states.

    A batch is padded to its longest sequence, rounded up to a multiple of `length_multiple`.
    """
    weights = jax.device_put({name: array.astype(np.float32) for name, array in bert.weights.items()})
    for batch in batches:
        lengths = np.array(list(map(len, batch)))
        padded_length = math.ceil(lengths.max() / length_multiple) * length_multiple
        mask = np.arange(min(padded_length, bert.window_length)) < lengths[:, None]
        embeddings = np.zeros((*mask.shape, bert.dim), np.float32)
        embeddings[mask] = np.concatenate(batch)
        yield np.asarray(_compute_mean_states(bert.config, weights, embeddings, mask))


@functools.partial(jax.jit, static_argnums=0)
@use_full_precision()
def _compute_mean_states(
    config: BertConfig,
    weights: Mapping[str, Array],
    embeddings: Float[Array, "sequence token dim"],
    mask: Bool[Array, "sequence token"],
) -> Float[Array, "sequence dim"]:
    return jax.vmap(functools.partial(apply_bert, config, weights))(embeddings, mask).mean(1, where=mask[..., None])


def _normalize_name(name: str) -> str:
    """Returns the name that `BertModel` gives the array `name` of a checkpoint."""
    for pattern, replacement in _NAME_SUBSTITUTIONS.items():
        name = re.sub(pattern, replacement, name)
    return name
