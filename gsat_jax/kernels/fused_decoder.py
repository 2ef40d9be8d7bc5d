"""All slots' decoders as one Pallas Mosaic GPU kernel. A block of 128 threads runs the caller's function for one slot.

Vectors are held in registers, distributed over the threads like the rows of a tile. Matrices stay in global memory
until `@` reads them. No tensor core is used: a matrix-vector product would leave it idle, and it lacks float32.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

Ref = Any
"""A reference to an array in the GPU's memory."""

_TILE_LAYOUT = plgpu.Layout.WGMMA  # a multiple of 64 rows
_ROW_LAYOUT, _COLUMN_LAYOUT = _TILE_LAYOUT.reduce(1), _TILE_LAYOUT.reduce(0)


def run_fused_decoder(
    decode_slot: Callable[..., Array],
    groups: Sequence[tuple[Array, ...]],
    turn: tuple[Array, ...],
    match_logits: Float[Array, " output"],
    temperature: Float[Array, ""],
) -> Float[Array, " output"]:
    """Returns the concatenated results of `decode_slot` for one turn. `vmap` adds turns to the grid.

    Args:
        decode_slot: Called as `(slot_index, slot, turn, match_logits, temperature)` with one slot's part of `groups`
            and `match_logits`. The matrices that it receives support only `@` with a vector.
        groups: `(query, query_bias, values, offsets)` for each group of slots of one width. The slots are stacked
            along axis 1 of `query`, and along axis 0 of the others.
        turn: `(states, summary, mask)`, with an integer mask.
        match_logits: An entry for each output of each slot. This and all other sizes must be multiples of 64.
        temperature: Passed on to `decode_slot`.
    """
    operands, tree = jax.tree.flatten((groups, turn, match_logits, temperature.reshape(1)))
    group_shapes = [offsets.shape for *_, offsets in groups]

    def run_fused_decoder_block(*refs: Ref) -> None:
        *inputs, output, scratch = refs
        groups, (states, summary, mask), match_logits, temperature = jax.tree.unflatten(tree, inputs)
        slot_index = jax.lax.axis_index("slot")

        def write_slot(group: tuple[Ref, ...], index: Array, output_start: int) -> None:
            query, query_bias, values, offsets = group
            span = pl.ds(output_start + index * offsets.shape[1], offsets.shape[1])
            query, values = _TiledMatrix(query.at[:, index], scratch), _TiledMatrix(values.at[index], scratch)
            slot = query, _load_vector(query_bias.at[index]), values, _load_vector(offsets.at[index])
            turn = _TiledMatrix(states, scratch), _load_vector(summary), _load_vector(mask) != 0
            output[span] = decode_slot(slot_index, slot, turn, _load_vector(match_logits.at[span]), temperature[0])

        slot_start = output_start = 0
        for group, (slot_count, width) in zip(groups, group_shapes, strict=True):  # narrow slots pay for no padding
            index = slot_index - slot_start
            pl.when((index >= 0) & (index < slot_count))(functools.partial(write_slot, group, index, output_start))
            slot_start, output_start = slot_start + slot_count, output_start + slot_count * width

    # The scratch buffer lasts for the whole kernel. Mosaic would reuse a scoped one for a reduction while it is read.
    scratch_size = max(*turn[0].shape, *(width for _, width in group_shapes))
    return plgpu.kernel(
        run_fused_decoder_block,
        out_type=jax.ShapeDtypeStruct(match_logits.shape, match_logits.dtype),
        scratch_types=[plgpu.SMEM((scratch_size,), jnp.float32)],
        grid=(sum(slot_count for slot_count, _ in group_shapes),),
        grid_names=("slot",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*operands)


class _TiledMatrix:
    """A matrix that is multiplied with a vector one tile at a time, so that a thread holds at most 128 of its entries.

    Threads exchange values through `scratch`, in shared memory. Mosaic puts a barrier on both sides of each write.
    """

    def __init__(self, ref: Ref, scratch: Ref) -> None:
        self._ref, self._scratch = ref, scratch

    def __matmul__(self, vector: Float[Array, " column"]) -> Float[Array, " row"]:
        self._scratch[: len(vector)] = vector
        return self._contract_axis(_load_vector(self._scratch.at[: len(vector)], _COLUMN_LAYOUT), axis=1)

    def __rmatmul__(self, vector: Float[Array, " row"]) -> Float[Array, " column"]:
        return self._contract_axis(vector, axis=0)

    def _contract_axis(self, vector: Array, axis: int) -> Array:
        size = self._ref.shape[1 - axis]
        tile_size = math.gcd(size, 128 if len(vector) <= 128 else 64)

        @pl.loop(0, size // tile_size)
        def _(tile_index: Array) -> None:
            span = pl.ds(tile_index * tile_size, tile_size)
            tile = plgpu.load(
                self._ref.at[span] if axis else self._ref.at[:, span], layout=_TILE_LAYOUT, optimized=False
            )
            broadcast = plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, tile.shape, (axis,)), _TILE_LAYOUT)
            self._scratch[span] = (tile * broadcast).sum(axis=axis)

        return _load_vector(self._scratch.at[:size])


def _load_vector(ref: Ref, layout: Any = _ROW_LAYOUT) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)
