"""The hyperparameters of the candidate-set tracker."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from gsat_jax.models.base import TemplateRate
from gsat_jax.models.encoders import EncoderSettings


class CandidateConfig(EncoderSettings, frozen=True):
    """Each field is a flag of `launch.train`."""

    TEMPLATE_STEP_COUNT: ClassVar[int] = 1_500
    FORMAT_1_VALUES: ClassVar[Mapping[str, Any]] = {
        **EncoderSettings.FORMAT_1_VALUES,
        "template_rate": 0.0,
        "unlisted_rate": 0.0,
        "parse_values": False,
        "text_dropout": 0.0,
    }
    TUNABLE_FIELDS: ClassVar[tuple[str, ...]] = (
        *("dropout", "word_dropout", "act_dropout", "text_dropout", "encoder_learning_rate_scale", "invent_for"),
        *("invent_rate", "babble_rate", "title_rate", "skip_rate", "mishear_rate", "unlisted_rate"),
    )
    # To a pretrained encoder, noise words resemble names, and synthetic values blur the kinds of value that it knows.
    TRANSFORMER_VALUES: ClassVar[Mapping[str, Any]] = {
        **EncoderSettings.TRANSFORMER_VALUES,
        "word_dropout": 0.1,
        "invent_rate": 0.0,
        "babble_rate": 0.0,
    }

    embedding_dim: Annotated[int, Meta(ge=1, description="Width of the trained word embeddings.")] = 64
    hidden_dim: Annotated[int, Meta(ge=1, description="Width of each direction of the LSTM.")] = 64
    spelling_dim: Annotated[int, Meta(ge=1, description="Width of a word's hashed character n-grams.")] = 128
    scorer_dim: Annotated[int, Meta(ge=1, description="Width of the candidate scorer's hidden layer.")] = 64
    dropout: Annotated[float, Meta(ge=0, lt=1, description="Dropout between layers.")] = 0.2
    word_dropout: Annotated[float, Meta(ge=0, lt=1, description="Fraction of words made unknown in training.")] = 0.15
    act_dropout: Annotated[
        float, Meta(ge=0, le=1, description="Fraction of training turns whose system acts are hidden.")
    ] = 0.2
    text_dropout: Annotated[
        float, Meta(ge=0, le=1, description="Fraction of training turns whose system text is hidden.")
    ] = 0.0
    invent_rate: Annotated[
        float, Meta(ge=0, le=1, description="Fraction of open values replaced by synthetic ones in training.")
    ] = 0.45
    babble_rate: Annotated[
        float, Meta(ge=0, le=1, description="Fraction of training turns into which noise words are inserted.")
    ] = 0.25
    title_rate: Annotated[
        float, Meta(ge=0, le=1, description="Fraction of synthetic values made of real words, as titles are.")
    ] = 0.6
    invent_for: Annotated[
        str, Meta(description="Comma-separated slots with mostly unseen values. Default: those with many values.")
    ] = ""
    skip_rate: Annotated[
        float, Meta(ge=0, le=1, description="Fraction of training turns with 1 or 2 words deleted beside a value.")
    ] = 0.0
    mishear_rate: Annotated[
        float,
        Meta(ge=0, le=1, description="Rate of corrupting a value that the system repeats, relative to invent_rate."),
    ] = 0.0

    template_rate: TemplateRate = 0.5
    unlisted_rate: Annotated[
        float,
        Meta(ge=0, le=1, description="Fraction of training values replaced by ones that their slot does not allow."),
    ] = 0.15
    parse_values: Annotated[
        bool, Meta(description="Make numbers, dates, times and addresses in the text candidates for untyped slots too.")
    ] = True

    def get_novel_slots(self) -> list[str]:
        """Returns the slot names in `invent_for`."""
        return [slot for slot in map(str.strip, self.invent_for.split(",")) if slot]
