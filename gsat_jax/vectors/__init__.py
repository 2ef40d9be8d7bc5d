"""Frozen, pretrained word vectors. Serving needs only `Vectors`; `sources.read_vectors` builds them for training."""

from gsat_jax.vectors.vectors import Vectors

__all__ = ["Vectors"]
