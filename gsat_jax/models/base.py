"""The protocols through which the trainer, the evaluator and `Tracker` use any tracker."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from msgspec import Meta

from gsat_jax.dialogue import Dialogue, Turn
from gsat_jax.io.records import Record
from gsat_jax.schema import Schema
from gsat_jax.state import State
from gsat_jax.vectors import Vectors

Params = dict[str, Any]
"""Nested dicts of arrays."""


TemplateRate = Annotated[
    float, Meta(ge=0, le=0.95, description="Fraction of training examples that are generated from templates.")
]


class Settings(Record, frozen=True, omit_defaults=False):
    """A record whose fields are flags of `launch.train`: each is annotated with `Meta(description=…)`."""

    FORMAT_1_VALUES: ClassVar[Mapping[str, Any]] = {}
    """For each field that format 1 lacks, the value that reproduces what its models and runs do."""
    TUNABLE_FIELDS: ClassVar[tuple[str, ...]] = ()
    """The fields that only affect training, and so may differ from those of the `--init` model."""


def uses_templates(config: Settings) -> bool:
    """Whether `config`, of any tracker, mixes generated turns into training."""
    return getattr(config, "template_rate", 0) > 0


class TrainingConfig(Settings, frozen=True):
    """The training options that all trackers share."""

    FORMAT_1_VALUES: ClassVar[Mapping[str, Any]] = {"min_word_dialogues": 1, "train_unscored": True}

    epochs: Annotated[int, Meta(ge=0, description="Passes over the training data; 0 derives them from its size.")] = 0
    batch_size: Annotated[int, Meta(ge=1, description="Examples in a step.")] = 32
    steps_at_once: Annotated[
        int, Meta(ge=1, le=256, description="Steps per dispatch to the device. Their batches have one shape.")
    ] = 1
    learning_rate: Annotated[float, Meta(gt=0, description="AdamW's peak learning rate.")] = 4e-3
    decay: Annotated[bool, Meta(description="Use a linear warm-up and cosine decay of the learning rate.")] = True
    weight_decay: Annotated[float, Meta(ge=0, description="AdamW's weight decay.")] = 0.05
    best_from: Annotated[
        float,
        Meta(ge=0, le=1, description="Fraction of the run after which an epoch can be selected as the best on dev."),
    ] = 0.0
    min_word_dialogues: Annotated[
        int,
        Meta(ge=1, description="Training dialogues that must contain a word for the vocabulary to store it."),
    ] = 3
    train_unscored: Annotated[
        bool, Meta(description='Train on turns marked "scored": false too. The DSTC2 protocol always does.')
    ] = False
    seed: Annotated[int, Meta(ge=0, lt=2**31, description="Seeds the weights, the data order and dropout.")] = 0


class ModelVocabulary(Record, frozen=True):
    """The strings that a model's weights are indexed by. All come from the training data and its schema.

    Fine-tuning appends entries, so the indices of existing ones do not change.

    Attributes:
        words: The vocabulary.
        slots: The slots that were trained, for a model that has weights for each.
        requestable: The requestables that were trained.
        acts: Names of acts, for a model that has weights for each.
        cleared: The slots that some training turn clears.
        values: The open slots' training labels. Only a candidate-set model of format 1 has them.
    """

    words: tuple[str, ...]
    slots: tuple[str, ...] = ()
    requestable: tuple[str, ...] = ()
    acts: tuple[str, ...] = ()
    cleared: tuple[str, ...] = ()
    values: dict[str, tuple[str, ...]] = {}  # noqa: RUF012


class Attention(Record, frozen=True):
    """The words that a model read in one turn, and for each slot a weight from 0 to 1 on each of them."""

    words: tuple[str, ...] = ()
    weights: dict[str, tuple[float, ...]] = {}  # noqa: RUF012 (msgspec copies the default)


class Program(NamedTuple):
    """A jitted function, for `launch.profile`. `calls` does the host's work, and returns each call's arguments."""

    about: str
    function: Any
    calls: Callable[[], list[tuple[Any, ...]]]
    donates: bool = False


class Predictor(Protocol):
    """Pure functions from turns to states. `Tracker` has validated their arguments."""

    def step(self, state: State, turn: Turn) -> State:
        """Returns the state after `turn`."""

    def track(self, dialogues: Sequence[Sequence[Turn]]) -> list[list[State]]:
        """Returns the states that `step` gives for each dialogue from an empty state, computed in batches."""

    def warm_up(self) -> None:
        """Compiles all that `step` can need, so that no turn within the limits waits for a compilation."""

    def attention(self, state: State, turn: Turn) -> Attention:
        """Returns each active slot's weight on each word that `step` reads."""

    def get_programs(self, state: State, turn: Turn) -> dict[str, Program]:
        """Returns the program that `step` runs, as "update", and any others that are worth profiling."""


class Model(Protocol):
    """A tracker's architecture for one schema and vocabulary, without its parameters. It is immutable."""

    Config: ClassVar[type[Settings]]
    """The class of its sizes and options. The defaults are meant for a user's own data."""
    default_training_config: ClassVar[TrainingConfig]
    """The training defaults for that configuration."""

    config: Any
    schema: Schema
    vocabulary: ModelVocabulary
    vectors: Vectors | None

    def __init__(self, config: Any, schema: Schema, vocabulary: ModelVocabulary, vectors: Vectors | None) -> None:
        """Raises `InputError` for a schema that the model cannot track; it may differ from the one trained on."""

    @staticmethod
    def build_vocabulary(
        config: Any, schema: Schema, dialogues: Sequence[Dialogue], min_word_dialogues: int
    ) -> ModelVocabulary:
        """Returns the vocabulary for `dialogues`: no label, and no word of under `min_word_dialogues` of them."""

    def init_params(self, key: PRNGKeyArray) -> Params:
        """Returns initial parameters. Their shapes depend on config, vocabulary and vectors, not on the schema."""

    def get_learning_rate_scales(self, params: Params) -> float | dict[str, Any]:
        """Returns multipliers of the learning rate, as a tree prefix of `params`: a float covers its whole subtree.

        A scale of 0 freezes its parameters: they get no gradient, Adam moments or weight decay. The result may depend
        on the names and shapes in `params`, but not on the values.
        """

    def extend_for_fine_tuning(
        self, params: Params, schema: Schema, vocabulary: ModelVocabulary
    ) -> tuple[Self, Params]:
        """Returns a model for `schema` whose vocabulary includes `vocabulary`, and `params` extended to match."""

    def build_examples(self, dialogues: Sequence[Dialogue]) -> Sequence[Any]:
        """Returns the training examples of `dialogues`: the units that are shuffled and batched. Called once a run.

        An unscored turn gives the next turn its previous state, and contributes nothing to the loss.
        """

    def featurize_example(self, example: Any, rng: np.random.Generator) -> Any:
        """Returns `example` and its targets, augmented, as a tree of NumPy arrays in one of a few padded shapes.

        It is called again in each epoch, and depends on its arguments alone. Examples of one shape are stacked into
        batches, and each shape compiles once.
        """

    def compute_loss(self, params: Params, batch: Any, key: PRNGKeyArray) -> Float[Array, " batch"]:
        """Returns the training loss of each example in `batch`, with dropout."""

    def build_predictor(self, params: Params, temperature: float) -> Predictor:
        """Returns a predictor for `params`, without recompiling: the trainer calls this for every evaluation.

        Logits are divided by `temperature`, which the trainer chooses on dev to calibrate the scores.
        """
