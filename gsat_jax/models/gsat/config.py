"""G-SAT's hyperparameters. The defaults are our recipe; the `_paper` flagfiles give the paper's model."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from gsat_jax.models.base import TemplateRate
from gsat_jax.models.encoders import EncoderSettings


class GsatConfig(EncoderSettings, frozen=True):
    """The layer sizes, loss options and augmentation rates. Each field is a flag of `launch.train`."""

    FORMAT_1_VALUES: ClassVar[Mapping[str, Any]] = {
        **EncoderSettings.FORMAT_1_VALUES,
        "template_rate": 0.0,
        "unlisted_rate": 0.0,
        "insert_acts_rate": 0.0,
    }

    embedding_dim: Annotated[
        int, Meta(ge=0, description="Dimension of the trained word embeddings; 0 uses only the frozen vectors.")
    ] = 64
    hidden_dim: Annotated[int, Meta(ge=1, description="Hidden size of each direction of the LSTM.")] = 64
    spelling_dim: Annotated[
        int, Meta(ge=0, description="Dimension of a word's hashed character n-grams, which unseen words have too.")
    ] = 256
    decoder: Annotated[
        Literal["paper", "light"],
        Meta(description="paper: additive attention and a constant none score. light: dot products for both."),
    ] = "light"
    matching: Annotated[
        bool, Meta(description="Match words to values, and add a learned term to the logit of each matched value.")
    ] = True
    dropout: Annotated[float, Meta(ge=0, lt=1, description="Dropout rate between layers.")] = 0.2
    request_weight: Annotated[
        float, Meta(gt=0, description="Weight of the request loss, relative to the loss of one slot.")
    ] = 1.0
    hide_acts_rate: Annotated[
        float,
        Meta(
            ge=0,
            le=1,
            description="Probability that a training turn uses the system's questions instead of its acts. "
            "With 0, a model that is trained on acts never reads the system's text.",
        ),
    ] = 0.3
    insert_acts_rate: Annotated[
        float,
        Meta(ge=0, le=1, description="Probability that a training turn gets random system acts that ask nothing."),
    ] = 0.5
    swap_rate: Annotated[
        float,
        Meta(ge=0, le=1, description="Probability that a requestable named in a training turn is replaced by another."),
    ] = 0.0
    splice_rate: Annotated[
        float, Meta(ge=0, le=1, description="Probability that a training turn is concatenated with another turn.")
    ] = 0.25
    reword_rate: Annotated[
        float,
        Meta(
            ge=0,
            le=1,
            description="Probability that a training turn is replaced by a short one that informs or declines a value. "
            "It applies only without templates, which supersede it.",
        ),
    ] = 0.15
    misspell_rate: Annotated[
        float, Meta(ge=0, le=1, description="Probability that a training turn gets typos and altered word endings.")
    ] = 0.4
    template_rate: TemplateRate = 0.5
    unlisted_rate: Annotated[
        float,
        Meta(ge=0, le=1, description="Fraction of training values replaced by ones that their slot does not allow."),
    ] = 0.15
    reluctance: Annotated[
        float, Meta(ge=0, le=10, description="Penalty on the dontcare logit of a slot that already has a value.")
    ] = 3.0
    lenient: Annotated[
        bool,
        Meta(description="In training, accept a slot's current value as well as none if a turn does not change it."),
    ] = True
