"""The candidate-set tracker behind the `Model` protocol."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from msgspec.structs import replace

from gsat_jax.augmentation.generator import TurnGenerator, count_generated_examples
from gsat_jax.dialogue import Dialogue
from gsat_jax.io.compressed import CompressedSequence
from gsat_jax.models.base import ModelVocabulary, Params, Settings, TrainingConfig
from gsat_jax.models.candidates.augmentation import Augmenter
from gsat_jax.models.candidates.candidate_generation import CandidateGenerator
from gsat_jax.models.candidates.config import CandidateConfig
from gsat_jax.models.candidates.examples import Example, Targets, build_examples, build_targets, compute_frame_loss
from gsat_jax.models.candidates.features import Featurizer, PackedInputs, unpack_inputs
from gsat_jax.models.candidates.network import Network
from gsat_jax.models.candidates.predictor import CandidatePredictor, build_serving_weights
from gsat_jax.models.candidates.schema_index import ParaphraseIndex, SchemaIndex, build_schema_tables
from gsat_jax.models.candidates.shapes import Shape, ShapeBuckets, select_shape
from gsat_jax.models.candidates.vocabulary import OPTION_ACTS, WordEmbedder, build_vocabulary
from gsat_jax.models.encoders import build_encoder, get_encoder_learning_rate_scales, uses_transformer
from gsat_jax.models.fine_tuning import extend_parameters
from gsat_jax.models.lexicon import Lexicon
from gsat_jax.schema import Schema, collect_open_values
from gsat_jax.vectors import Vectors

_MIN_EXAMPLES_FOR_FINE_SHAPES = 5_000


class CandidateModel:
    """Predicts, from a turn and the previous state, whether each active slot keeps, clears or replaces its value."""

    Config: ClassVar[type[Settings]] = CandidateConfig
    default_training_config: ClassVar[TrainingConfig] = TrainingConfig(learning_rate=3e-3)

    def __init__(
        self, config: CandidateConfig, schema: Schema, vocabulary: ModelVocabulary, vectors: Vectors | None
    ) -> None:
        self.config, self.schema, self.vocabulary, self.vectors = config, schema, vocabulary, vectors
        embedder = WordEmbedder(Lexicon(vocabulary.words, config.spelling_dim, vectors))
        self.schema_index = SchemaIndex(schema, vocabulary)
        self.generator = CandidateGenerator(
            self.schema_index,
            vocabulary,
            ParaphraseIndex(embedder, self.schema_index.listed_values),
            allows_final_period=uses_transformer(config),
        )
        self.shapes = ShapeBuckets(self.schema_index)
        self.featurizer = Featurizer(self.schema_index, vocabulary, embedder)
        self._tables = build_schema_tables(self.schema_index, embedder, detects_unlisted=config.unlisted_rate > 0)
        encoder = build_encoder(config, config.hidden_dim, vectors)
        self._network = Network(config, embedder.lexicon.size, encoder, OPTION_ACTS[0] in vocabulary.acts)

    @staticmethod
    def build_vocabulary(
        config: CandidateConfig, schema: Schema, dialogues: Sequence[Dialogue], min_word_dialogues: int
    ) -> ModelVocabulary:
        return build_vocabulary(config, schema, dialogues, min_word_dialogues)

    def init_params(self, key: PRNGKeyArray) -> Params:
        tables, inputs = jax.device_put((self._tables, self.featurizer.build_empty_inputs(self.shapes.all[0])))
        return self._network.init(key, method=lambda network: network(inputs, tables, network.embed_schema(tables)))[
            "params"
        ]

    def get_learning_rate_scales(self, params: Params) -> Params:
        return get_encoder_learning_rate_scales(self.config, params)

    def extend_for_fine_tuning(
        self, params: Params, schema: Schema, vocabulary: ModelVocabulary
    ) -> tuple[Self, Params]:
        """`invent_for` keeps only the slots that are still open in `schema`."""
        novel_slots = [
            name for name in self.config.get_novel_slots() if name in schema.slots and not schema.slots[name].closed
        ]
        config = replace(self.config, invent_for=",".join(novel_slots))
        return extend_parameters(
            type(self)(config, self.schema, self.vocabulary, self.vectors), params, schema, vocabulary
        )

    def build_examples(self, dialogues: Sequence[Dialogue]) -> Sequence["_TrainingExample"]:
        values = collect_open_values(self.schema, dialogues)
        packed = CompressedSequence(
            (example for dialogue in dialogues for example in build_examples(dialogue, self.schema_index)), Example
        )
        augmenter = Augmenter(self.config, self.schema_index, self.vocabulary.words, values, self.vectors, packed)
        count = count_generated_examples(len(packed), self.config.template_rate)
        generators = [TurnGenerator(self.schema, dialogues, self.vectors)] * count if count else []
        is_long_run = uses_transformer(self.config) and len(packed) >= _MIN_EXAMPLES_FOR_FINE_SHAPES
        return _TrainingSet(packed, generators, augmenter, self.shapes.fine if is_long_run else self.shapes.batched)

    def featurize_example(self, example: "_TrainingExample", rng: np.random.Generator) -> tuple[PackedInputs, Targets]:
        source, augmenter, shapes = example
        augmented = augmenter(source, rng) if isinstance(source, Example) else augmenter.generate_example(source, rng)
        return self._featurize_augmented(augmented, augmenter, shapes, rng)

    def _featurize_augmented(
        self, example: Example, augmenter: Augmenter, shapes: Sequence[Shape], rng: np.random.Generator
    ) -> tuple[PackedInputs, Targets]:
        parsed_turn = self.generator.parse_turn(
            example.full_before, example.turn, augmenter.sample_masked_keys(example, rng)
        )
        frame = self.schema_index.get_frames(example.turn)[example.frame_index]
        shape = select_shape(shapes, parsed_turn, frame)
        targets = build_targets(example, parsed_turn, frame, shape, self.schema_index, self.vocabulary)
        return self.featurizer.featurize(example.full_before, parsed_turn, frame, shape), targets

    def compute_loss(
        self, params: Params, batch: tuple[PackedInputs, Targets], key: PRNGKeyArray
    ) -> Float[Array, " batch"]:
        names_key, frames_key = jax.random.split(key)
        tables = jax.device_put(self._tables)
        _, candidates, slots, requestable, _ = jax.vmap(unpack_inputs)(batch[0])
        name_ids = jnp.hstack([candidates.names, slots.names, requestable.names]).ravel()
        embeddings = self._network.apply(
            {"params": params},
            tables,
            name_ids if len(name_ids) < len(tables.names) else None,
            method="embed_schema",
            rngs={"dropout": names_key},
        )

        def compute_example_loss(inputs: PackedInputs, targets: Targets, key: PRNGKeyArray) -> Array:
            output: Any = self._network.apply({"params": params}, inputs, tables, embeddings, rngs={"dropout": key})
            return compute_frame_loss(output, inputs, targets)

        return jax.vmap(compute_example_loss)(*batch, jax.random.split(frames_key, len(batch[0].buffer)))

    def build_predictor(self, params: Params, temperature: float) -> CandidatePredictor:
        weights = build_serving_weights(self._network, params, self._tables, temperature)
        return CandidatePredictor(
            self.schema_index, self.generator, self.shapes, self.featurizer, self._network, weights
        )


class _TrainingExample(NamedTuple):
    source: Example | TurnGenerator
    augmenter: Augmenter
    shapes: Sequence[Shape]


@dataclasses.dataclass(frozen=True)
class _TrainingSet(Sequence[_TrainingExample]):
    """The examples, then a generator for each turn from templates, each paired with the augmenter.

    Both hold training labels, and so must not be part of the model.
    """

    examples: Sequence[Example]
    generators: Sequence[TurnGenerator]
    augmenter: Augmenter
    shapes: Sequence[Shape]

    def __len__(self) -> int:
        return len(self.examples) + len(self.generators)

    def __getitem__(self, index: Any) -> Any:
        count = len(self.examples)
        source = self.examples[index] if index < count else self.generators[index - count]
        return _TrainingExample(source, self.augmenter, self.shapes)
