"""Random numbers for training: a JAX PRNG that hashes a counter twice, and sampling on the host.

JAX's default PRNG lowers to a loop at each use, and on a CPU those loops take most of a training step's compile time.
This one fuses with neighbouring operations. It suffices for initialization and dropout, and is not cryptographic.
"""

import math
from collections.abc import Sequence

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32


def create_key(seed: int) -> PRNGKeyArray:
    """Returns a key of this PRNG, for the functions of `jax.random`."""
    return jax.random.key(seed, impl=_PRNG_IMPLEMENTATION)


@jax.jit
def create_run_keys(seed: int) -> tuple[PRNGKeyArray, PRNGKeyArray]:
    """Returns a run's keys for parameter initialization and for dropout."""
    init_key, dropout_key = jax.random.split(create_key(seed))
    return init_key, dropout_key


def sample_item[T](choices: Sequence[T], rng: np.random.Generator) -> T:
    """Returns a uniformly random one of `choices`, without the copy into an array that `rng.choice` makes."""
    return choices[int(rng.integers(len(choices)))]


def _mix_bits(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Applies the finalizer of MurmurHash3: each bit of `x` flips about half of the result's bits."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _hash_counters(key: UInt32[Array, " 2"], counters: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    return _mix_bits(_mix_bits(counters + key[0]) ^ key[1])


def _generate_bits(key: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    if bit_width > 32:
        raise NotImplementedError(f"bit_width is {bit_width}, and this PRNG generates at most 32 bits for each value.")
    counters = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return _hash_counters(key, counters).astype(f"uint{bit_width}")


def _fold_in(key: Array, data: Array | int) -> Array:
    counters = 2 * jnp.uint32(data) + jnp.arange(2, dtype=jnp.uint32)
    return _block_key_fusion(_generate_bits(~key, 32, (2,)) ^ _hash_counters(key[::-1], counters))


def _block_key_fusion(keys: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Returns `keys` unchanged, rebuilt from their halves by a reduction, which XLA does not fuse into consumers.

    Otherwise each use would recompute its key's whole derivation, and LLVM's time doubles with each shift in the chain.
    """
    masks = np.broadcast_to(np.array([0xFFFF0000, 0xFFFF], np.uint32), (*keys.shape, 2))
    return jnp.bitwise_or.reduce(keys[..., None] & masks, axis=-1)


_PRNG_IMPLEMENTATION = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _fold_in(jnp.array([0x9E3779B9, 0x7F4A7C15], jnp.uint32), seed),
    split=lambda key, shape: _block_key_fusion(_generate_bits(key, 32, (*shape, 2))),
    random_bits=_generate_bits,
    fold_in=_fold_in,
    name="murmur",
    tag="murmur",
)
