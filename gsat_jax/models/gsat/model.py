"""G-SAT's implementation of the `Model` protocol: its vocabulary, parameters and training loss."""

import functools
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from gsat_jax.augmentation.generator import SYSTEM_ACT_NAMES, list_template_words
from gsat_jax.dialogue import Dialogue
from gsat_jax.errors import InputError
from gsat_jax.models.base import ModelVocabulary, Params, Settings, TrainingConfig
from gsat_jax.models.encoders import build_encoder, get_encoder_learning_rate_scales
from gsat_jax.models.fine_tuning import extend_parameters
from gsat_jax.models.gsat.config import GsatConfig
from gsat_jax.models.gsat.examples import Example, ExampleBuilder, FeaturizedExample, TemplateExample
from gsat_jax.models.gsat.features import END, START, Featurizer, format_act, get_system_text
from gsat_jax.models.gsat.network import Network
from gsat_jax.models.gsat.output_layout import CLEAR, KEEP, REFUSE, UNLISTED, tokenize_value
from gsat_jax.models.gsat.predictor import GsatPredictor
from gsat_jax.models.gsat.serving import ServingPrograms
from gsat_jax.models.gsat.token_cache import TokenCache
from gsat_jax.models.lexicon import Lexicon, find_common_words
from gsat_jax.nn.layers import compute_binary_loss, compute_choice_loss
from gsat_jax.runtime.padding import MASKED_LOGIT
from gsat_jax.schema import Schema, iterate_phrases
from gsat_jax.text.normalization import DONTCARE
from gsat_jax.text.tokenization import tokenize
from gsat_jax.text.value_matching import ValueMatcher
from gsat_jax.vectors import Vectors


class GsatModel:
    """Encodes each turn independently, and predicts for each slot the value that the turn sets, if any."""

    Config: ClassVar[type[Settings]] = GsatConfig
    default_training_config: ClassVar[TrainingConfig] = TrainingConfig(steps_at_once=4, best_from=0.8)

    def __init__(
        self, config: GsatConfig, schema: Schema, vocabulary: ModelVocabulary, vectors: Vectors | None
    ) -> None:
        self.config, self.schema, self.vocabulary, self.vectors = config, schema, vocabulary, vectors
        lexicon = Lexicon(vocabulary.words, config.spelling_dim, vectors)
        matcher = ValueMatcher(iterate_phrases(schema.slots), fuzzy=True)
        if not config.embedding_dim and not lexicon.frozen_dim:
            raise InputError(
                "the input dimension is 0: --embedding_dim=0, --spelling_dim=0 and --vectors is empty. "
                "Set at least one of them."
            )
        self.network = Network(config, schema, vocabulary, lexicon, build_encoder(config, config.hidden_dim, vectors))
        self.output_layout, self.serving = self.network.layout, ServingPrograms(self.network)
        self.featurizer = Featurizer(config, schema, vocabulary, self.output_layout, lexicon, matcher)
        token_cache = TokenCache(self.featurizer.compute_token_features, self.featurizer.column_count)
        self._example_builder = ExampleBuilder(
            config, schema, self.output_layout, self.featurizer, token_cache, matcher
        )

    @staticmethod
    def build_vocabulary(
        config: GsatConfig, schema: Schema, dialogues: Sequence[Dialogue], min_word_dialogues: int
    ) -> ModelVocabulary:
        acts = {act for dialogue in dialogues for turn in dialogue.turns for act in turn.system_acts}
        if not any(act.slot for act in acts):  # acts without slots omit what was asked, so use the system's text
            acts.clear()

        def iterate_words(dialogue: Dialogue) -> Iterator[str]:
            for turn in dialogue.turns:
                act_texts = map(format_act, turn.system_acts if acts else ())
                for text in (
                    *dict(turn.get_weighted_hypotheses()),
                    get_system_text(turn, config, has_acts=bool(acts)),
                    *act_texts,
                ):
                    yield from tokenize(text)

        values = [KEEP, DONTCARE, CLEAR, *([UNLISTED] if config.unlisted_rate else []), *schema.request_names]
        values += [value for slot in schema.slots.values() for value in slot.values]
        words = {START, END, *find_common_words(map(iterate_words, dialogues), min_word_dialogues)}
        words.update(word for value in values for word in tokenize_value(value))
        changes = (change for dialogue in dialogues for turn in dialogue.iterate_changes() for change in turn.items())
        act_names, cleared = {act.act for act in acts}, {slot for slot, value in changes if value is None}
        if config.template_rate:
            act_names.update(SYSTEM_ACT_NAMES if acts else ())
            words.update(list_template_words(schema, dialogues), SYSTEM_ACT_NAMES, ["=", REFUSE])
            cleared.update(schema.slots)
        return ModelVocabulary(
            words=tuple(sorted(words)),
            slots=tuple(schema.slots),
            acts=tuple(sorted(act_names)),
            cleared=tuple(sorted(cleared)),
        )

    def init_params(self, key: PRNGKeyArray) -> Params:
        return self.network.init_params(key)

    def get_learning_rate_scales(self, params: Params) -> Params:
        return get_encoder_learning_rate_scales(self.config, params)

    def extend_for_fine_tuning(
        self, params: Params, schema: Schema, vocabulary: ModelVocabulary
    ) -> tuple[Self, Params]:
        model, params = extend_parameters(self, params, schema, vocabulary)
        return model, _move_request_decoder_last(params, len(self.vocabulary.slots))

    def build_examples(self, dialogues: Sequence[Dialogue]) -> list[Example | TemplateExample]:
        return self._example_builder.build_examples(dialogues, self.vectors)

    def featurize_example(self, example: Example | TemplateExample, rng: np.random.Generator) -> FeaturizedExample:
        return self._example_builder.featurize_example(example, rng)

    def compute_loss(self, params: Params, batch: FeaturizedExample, key: PRNGKeyArray) -> Float[Array, " batch"]:
        values_key, turns_key = jax.random.split(key)
        weights = self.network.prepare_weights(params, 1.0, values_key)

        compute_slot_losses = jax.vmap(functools.partial(compute_slot_loss, request_weight=self.config.request_weight))

        def compute_turn_loss(
            rows: Array, accepted: Array, overwrite_mask: Array, hidden_mask: Array, key: PRNGKeyArray
        ) -> Array:
            losses = []
            for logits, group in zip(
                self.network.compute_logits(*weights, rows, key), self.output_layout.groups, strict=True
            ):
                logits = jnp.where(group.get_rows(overwrite_mask), logits - self.config.reluctance, logits)
                logits = jnp.where(group.get_rows(hidden_mask), MASKED_LOGIT, logits)
                losses.append(
                    compute_slot_losses(logits, group.get_rows(accepted), group.get_rows(self.network.is_request)[:, 0])
                )
            return jnp.concatenate(losses).sum()

        rows, accepted, overwrite_mask, hidden_mask = map(jnp.asarray, batch)
        keys = jax.random.split(turns_key, len(rows))
        return jax.vmap(compute_turn_loss)(rows, accepted, overwrite_mask, hidden_mask, keys)

    def build_predictor(self, params: Params, temperature: float) -> GsatPredictor:
        return GsatPredictor(self.serving, self.featurizer, params, temperature)


@jax.named_scope("loss")
def compute_slot_loss(
    logits: Float[Array, " outcome"],
    accepted: Bool[Array, " outcome"],
    is_requests: Bool[Array, ""],
    request_weight: float,
) -> Float[Array, ""]:
    """Returns one row's loss: softmax cross-entropy for a slot, or binary cross-entropy for each requestable.

    The first outcome of the requests' row is `KEEP`, which has no loss.
    """
    inform_loss = compute_choice_loss(logits, accepted)
    request_loss = compute_binary_loss(logits, accepted)[1:].sum()
    return jnp.where(is_requests, request_weight * request_loss, inform_loss)


def _move_request_decoder_last(params: Params, request_index: int) -> Params:
    """Returns `params` with the request decoder and its embedding moved from `request_index` to the last index."""

    def move_to_end(stacked: np.ndarray) -> np.ndarray:
        return np.concatenate([stacked[:request_index], np.roll(stacked[request_index:], -1, axis=0)])

    params = params | {"decoders": jax.tree.map(move_to_end, params["decoders"])}
    if "marks" in params:
        params["marks"] = params["marks"] | {"slot": move_to_end(params["marks"]["slot"])}
    return params
