"""Fast, accurate dialogue state tracking."""

import importlib
from typing import TYPE_CHECKING

from gsat_jax.dialogue import Act, Hypothesis, Turn
from gsat_jax.errors import InputError
from gsat_jax.schema import Schema
from gsat_jax.state import Change, State

__all__ = ["Act", "Attention", "Change", "Hypothesis", "InputError", "Schema", "State", "Tracker", "Turn"]

if TYPE_CHECKING:
    from gsat_jax.models.base import Attention
    from gsat_jax.tracker import Tracker
else:
    # These two import JAX, which takes longer than reading most data does.
    _LAZY_IMPORTS = {"Attention": "gsat_jax.models.base", "Tracker": "gsat_jax.tracker"}

    def __getattr__(name: str) -> type:
        if name not in _LAZY_IMPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY_IMPORTS[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY_IMPORTS]
