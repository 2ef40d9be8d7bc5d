"""Tokenisation, value equality and value matching."""

from gsat_jax.text.tokenization import tokenize

__all__ = ["tokenize"]
