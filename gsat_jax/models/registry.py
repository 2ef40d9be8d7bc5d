"""The registry of trackers by name."""

from collections.abc import Callable

from gsat_jax.models.base import Model, Predictor
from gsat_jax.models.baselines import FocusPredictor, RulePredictor
from gsat_jax.models.candidates.model import CandidateModel
from gsat_jax.models.gsat.model import GsatModel
from gsat_jax.models.published.model import PublishedModel
from gsat_jax.schema import Schema

MODELS: dict[str, type[Model]] = {"gsat": GsatModel, "candidates": CandidateModel, "published": PublishedModel}
"""The trainable trackers."""

BASELINES: dict[str, Callable[[Schema | None], Predictor]] = {"rule": RulePredictor, "focus": FocusPredictor}
"""The trackers that need no training."""


def get_model_name(model: Model) -> str:
    """Returns the key of `model`'s class in `MODELS`."""
    return next(name for name, model_class in MODELS.items() if isinstance(model, model_class))
