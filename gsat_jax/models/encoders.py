"""The settings that select a tracker's encoder, and what depends on that choice in both trackers."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import jax
from msgspec import Meta
from msgspec.structs import replace

from gsat_jax.errors import InputError
from gsat_jax.models.base import Model, Params, Settings, TrainingConfig
from gsat_jax.nn.encoder import Encoder
from gsat_jax.nn.lstm import BiLSTM
from gsat_jax.nn.transformer import PRETRAINED_PARAMETER_NAME, Transformer
from gsat_jax.vectors import Vectors

_TRANSFORMER_BATCH_SIZE = 16
_TRANSFORMER_DEFAULTS: Mapping[str, Any] = {
    "encoder_model": "sentence-transformers/all-MiniLM-L6-v2",
    "encoder_layers": 3,
    "encoder_learning_rate_scale": 0.06,
}


class EncoderSettings(Settings, frozen=True):
    """The fields that G-SAT's config and the candidate-set tracker's share."""

    FORMAT_1_VALUES: ClassVar[Mapping[str, Any]] = {"encoder": "lstm", **_TRANSFORMER_DEFAULTS}
    TRANSFORMER_VALUES: ClassVar[Mapping[str, Any]] = {"template_rate": 0.25}
    """The fields whose default differs with `--encoder=transformer`."""
    TEMPLATE_STEP_COUNT: ClassVar[int] = 3_000
    """The steps that `--epochs=0` gives the LSTM with templates: as many as 2 cores run well within 5 minutes."""

    encoder: Annotated[
        Literal["lstm", "transformer"],
        Meta(description="lstm: a BiLSTM, trained from scratch. transformer: --encoder_model, fine-tuned."),
    ] = "lstm"
    encoder_model: Annotated[
        str, Meta(min_length=1, description="The pretrained transformer: a hub name or a directory.")
    ] = _TRANSFORMER_DEFAULTS["encoder_model"]
    encoder_layers: Annotated[
        int, Meta(ge=1, description="Number of the transformer's layers to keep, from the first.")
    ] = _TRANSFORMER_DEFAULTS["encoder_layers"]
    encoder_learning_rate_scale: Annotated[
        float, Meta(ge=0, le=1, description="The transformer's learning rate over --learning_rate; 0 freezes it.")
    ] = _TRANSFORMER_DEFAULTS["encoder_learning_rate_scale"]

    def __post_init__(self) -> None:
        for name, default in _TRANSFORMER_DEFAULTS.items():
            if self.encoder != "transformer" and (value := getattr(self, name)) != default:
                raise InputError(f"--{name}={value} requires --encoder=transformer, but the encoder is {self.encoder}.")


def uses_transformer(config: Settings) -> bool:
    """Whether `config`, of any tracker, selects the pretrained encoder."""
    return isinstance(config, EncoderSettings) and config.encoder == "transformer"


def build_encoder(config: EncoderSettings, hidden_dim: int, vectors: Vectors | None) -> Encoder:
    """Returns the encoder that `config` selects, without parameters. Its states have `2 * hidden_dim` entries."""
    if not uses_transformer(config):
        return BiLSTM(hidden_dim)
    if vectors is None or vectors.encoder is None:
        raise InputError('encoder="transformer" requires vectors that include the pretrained encoder.')
    return Transformer(vectors.encoder.bert, 2 * hidden_dim)


def get_encoder_learning_rate_scales(config: EncoderSettings, params: Params) -> Params:
    """Implements `Model.get_learning_rate_scales`: 1 for all of `params` that were not pretrained."""
    key = jax.tree_util.DictKey(PRETRAINED_PARAMETER_NAME)
    return jax.tree.map_with_path(lambda path, _: config.encoder_learning_rate_scale if key in path else 1.0, params)


def get_default_config(model_class: type[Model], encoder: str | None) -> Settings:
    """Returns the default config of `model_class` for the value `encoder` of `--encoder`."""
    config = model_class.Config()
    if isinstance(config, EncoderSettings) and encoder == "transformer":
        return replace(config, encoder=encoder, **config.TRANSFORMER_VALUES)
    return config


def get_default_training_config(model_class: type[Model], config: Settings) -> TrainingConfig:
    """Returns the training defaults of `model_class` for `config`. A transformer's steps are slow, so it has few."""
    defaults = model_class.default_training_config
    return replace(defaults, batch_size=_TRANSFORMER_BATCH_SIZE) if uses_transformer(config) else defaults
