"""Training examples, and their independence of services that are only in the schema."""

import numpy as np

from gsat_jax import Schema, Turn
from gsat_jax.dialogue import Dialogue, Labels, Span
from gsat_jax.models.base import ModelVocabulary
from gsat_jax.models.candidates.config import CandidateConfig
from gsat_jax.models.candidates.examples import ALL_OCCURRENCES, ValueTag, build_examples
from gsat_jax.models.candidates.features import unpack_inputs
from gsat_jax.models.candidates.model import CandidateModel
from gsat_jax.models.candidates.schema_index import SchemaIndex

SLOTS = {"inn.name": {}, "inn.beds": {"values": ["1", "2"]}, "inn.nights": {"values": ["1", "2"]}, "cab.time": {}}
SCHEMA = Schema.load({"slots": SLOTS})
VOCABULARY = ModelVocabulary((), (), acts=("user request",), values={"cab.time": ("09:15",), "inn.name": ("the swan",)})


def test_tags_come_from_spans_or_else_from_states():
    turns = (Turn("2 beds", "Try Elm Lodge"), Turn("yes, 2 nights, 2 beds"))
    first_labels = Labels({"inn.beds": ("2",)})
    state = {"inn.beds": ("2",), "inn.nights": ("2",), "inn.name": ("elm lodge",)}

    def build_dialogue_examples(last_labels):
        return list(build_examples(Dialogue("d", turns, (first_labels, last_labels)), SchemaIndex(SCHEMA, VOCABULARY)))

    first_example, second_example = build_dialogue_examples(Labels(state))
    assert (first_example.user_tags, first_example.system_tags) == (
        (ValueTag("inn.beds", "2"),),
        (ValueTag("inn.name", "elm lodge"),),
    )
    assert (second_example.before.values, second_example.before.offers) == (
        {"inn.beds": "2"},
        {"inn.name": "elm lodge"},
    )
    assert second_example.user_tags == (ValueTag("inn.nights", "2", ALL_OCCURRENCES),)
    _, second_example = build_dialogue_examples(
        Labels(state, spans=(Span("inn.nights", 5, 6), Span("inn.beds", 15, 16)))
    )
    assert second_example.user_tags == (ValueTag("inn.nights", "2", 0), ValueTag("inn.beds", "2", 1))


def test_the_vocabulary_ignores_services_absent_from_training():
    dialogue = Dialogue("d", (Turn("the Swan", domains=("inn",)),), (Labels({"inn.name": ("the swan",)}),))
    extended_schema = Schema.load({"slots": {**SLOTS, "spa.bath": {"values": ["mud"], "description": "kind of bath"}}})
    vocabularies = [
        CandidateModel.build_vocabulary(CandidateConfig(), item, [dialogue] * 2, 1)
        for item in (SCHEMA, extended_schema)
    ]
    assert vocabularies[0] == vocabularies[1] and "swan" in vocabularies[0].words


def test_examples_ignore_services_absent_from_training():
    turn = Turn("the swan, 2 beds", "at 9:15?", domains=("inn",))
    dialogue = Dialogue("d", (turn,), (Labels({"inn.name": ("the swan",), "inn.beds": ("2",)}),))
    extended_schema = Schema.load({"slots": {**SLOTS, "spa.bath": {"values": ["the swan", "2 beds"]}}})
    candidates = []
    for schema in (SCHEMA, extended_schema):
        model, rng = CandidateModel(CandidateConfig(), schema, VOCABULARY, None), np.random.default_rng(0)
        inputs = [model.featurize_example(model.build_examples([dialogue])[0], rng)[0] for _ in range(30)]
        # Skips `value_ids`, which are arbitrary.
        candidates.append([np.delete(unpack_inputs(item).candidates[:-1], 1, axis=0) for item in inputs])
    np.testing.assert_array_equal(*candidates)
