"""Host candidates, and the schema lookups and frames that they depend on."""

import operator
import tracemalloc

import pytest

from gsat_jax import Act, Schema, State, Turn
from gsat_jax.dialogue import Hypothesis
from gsat_jax.models.base import ModelVocabulary
from gsat_jax.models.candidates.candidate_generation import (
    CURRENT_VALUE,
    EARLIER_OFFER,
    MAX_AGE,
    MAX_CANDIDATES,
    MIN_CONTEXT_CANDIDATES,
    TARGET_CANDIDATE_COUNT,
    TEXT_MATCH,
    update_offers_and_ages,
)
from gsat_jax.models.candidates.config import CandidateConfig
from gsat_jax.models.candidates.model import CandidateModel
from gsat_jax.models.candidates.schema_index import SchemaIndex
from gsat_jax.models.candidates.shapes import ShapeBuckets, select_shape

SLOTS = {"inn.name": {}, "inn.beds": {"values": ["1", "2"]}, "inn.nights": {"values": ["1", "2"]}, "cab.time": {}}
SCHEMA = Schema.load({"slots": SLOTS})
VOCABULARY = ModelVocabulary((), (), acts=("user request",), values={"cab.time": ("09:15",), "inn.name": ("the swan",)})
INDEX = SchemaIndex(SCHEMA, VOCABULARY)


@pytest.mark.parametrize(
    ("slot", "value", "expected"),
    [
        ("cab.time", "9:15", "9:15"),
        ("cab.time", "9:45", "9:45"),
        ("cab.time", "915", "915"),
        ("cab.time", "91:5", "91:5"),
        ("inn.name", "The SWAN", "The SWAN"),
        ("inn.name", " Elm Lodge", "Elm Lodge"),
        ("inn.beds", "3", None),
        ("inn.beds", "DontCare", "dontcare"),
    ],
)
def test_canonicalize_returns_the_schemas_spelling(slot, value, expected):
    assert INDEX.known_values.canonicalize(slot, value, None) == expected


def test_many_slots_are_split_by_domain_and_every_frame_has_a_shape():
    slots = {f"d{domain}.s{slot}": {} for domain, size in enumerate([3, 5, 12, 20, 70]) for slot in range(size)}
    model = CandidateModel(CandidateConfig(), Schema.load({"slots": slots}), VOCABULARY, None)
    for domains, sizes in [(None, [3, 5, 12, 20, 70]), (("d0", "d3"), [23]), (("d1", "d4"), [5, 70]), ((), [])]:
        turn = Turn("hello", domains=domains)
        frames = model.schema_index.get_frames(turn)
        assert [len(frame.slots) for frame in frames] == sizes
        shapes = [select_shape(model.shapes.all, model.generator.parse_turn(State(), turn), frame) for frame in frames]
        assert all(size <= shape.slot_count < max(2 * size, 9) for size, shape in zip(sizes, shapes, strict=True))


def test_a_full_set_drops_the_oldest_values_first():
    schema = Schema.load({"slots": {**SLOTS, **{f"old.s{n}": {} for n in range(50)}}})
    generator = CandidateModel(CandidateConfig(), schema, VOCABULARY, None).generator
    values = {f"old.s{n}": f"v{n}" for n in range(50)}
    state = State(values, offers={"inn.name": "Elm"}, ages={"old.s49": 0})
    candidates = generator.parse_turn(state, Turn("the swan", domains=("inn",))).candidates
    assert len(candidates) == TARGET_CANDIDATE_COUNT
    assert [(candidate.value, candidate.source) for candidate in candidates[:3]] == [
        ("the swan", TEXT_MATCH),
        ("Elm", EARLIER_OFFER),
        ("v49", CURRENT_VALUE),
    ]


def test_many_repeated_external_candidates_use_little_memory():
    generator = CandidateModel(CandidateConfig(), SCHEMA, VOCABULARY, None).generator
    turn = Turn("elm " * 1000, candidates={"inn.name": ("elm",) * 500 + tuple("elm" + "!" * n for n in range(100))})
    tracemalloc.start()
    candidates = generator.parse_turn(State(), turn).candidates
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [(candidate.value, candidate.span) for candidate in candidates] == [
        ("elm", (2 + n, 3 + n)) for n in range(1000)
    ]
    assert peak < 5 * 2**20  # a candidate for each pair would take over 50 MiB


@pytest.mark.parametrize("act_count", [31, 32, 200, 700])
def test_acts_displace_neither_the_users_values_nor_the_state(act_count):
    vocabulary = ModelVocabulary((), acts=("system a", "user a", "user request"))
    model = CandidateModel(
        CandidateConfig(), Schema.load({"slots": {"n": {}, "b": {"values": ["two"]}}}), vocabulary, None
    )
    acts = tuple(Act("a", "n", str(number)) for number in range(act_count))
    turn = Turn("two", system_acts=acts, user_acts=acts)
    parsed_turn = model.generator.parse_turn(State({"n": "Elm"}), turn)
    assert {"two", "Elm"} < {candidate.value for candidate in parsed_turn.candidates}
    assert len(parsed_turn.candidates) == min(2 * act_count + 1, MAX_CANDIDATES - MIN_CONTEXT_CANDIDATES) + 1
    assert select_shape(model.shapes.all, parsed_turn, model.schema_index.get_frames(turn)[0]).candidate_count >= len(
        parsed_turn.candidates
    )


def test_a_typo_is_matched_among_any_number_of_values():
    values = ["Oskerby", *(f"inn {number}" for number in range(6_000))]
    model = CandidateModel(CandidateConfig(), Schema.load({"slots": {"inn": {"values": values}}}), VOCABULARY, None)
    assert [candidate.value for candidate in model.generator.parse_turn(State(), Turn("in Oskreby")).candidates] == [
        "Oskerby"
    ]


def test_a_value_has_the_score_of_all_hypotheses_that_say_it():
    generator = CandidateModel(CandidateConfig(), SCHEMA, VOCABULARY, None).generator
    asr = (Hypothesis("2 beds", 0.5), Hypothesis("the swan", 0.3), Hypothesis("2 at the swan", 0.2))
    candidates = [
        (candidate.value, candidate.score, candidate.span)
        for candidate in generator.parse_turn(State(), Turn(asr=asr)).candidates
    ]
    assert candidates == [("2", 0.7, (2, 3)), ("the swan", 0.5, (0, 0))]


def test_offers_and_ages_are_updated():
    before = State(offers={"inn.name": "Elm", "cab.time": "8"}, ages={"cab.time": MAX_AGE, "inn.beds": 0})
    acts = (Act("offer", "inn.name", "Oak"), Act("inform", "inn.phone", "555"))
    offers, ages = update_offers_and_ages(
        before, Turn(system_acts=acts), {"inn.nights": "2"}, {"inn.name": "Ash"}, INDEX
    )
    assert offers == {"inn.name": "Oak", "cab.time": "8"}
    assert ages == {"cab.time": MAX_AGE, "inn.beds": 1, "inn.name": 0, "inn.nights": 0}
    assert (
        update_offers_and_ages(before, Turn(system_acts=(Act("deny", "cab.time", "9"),)), {}, {}, INDEX)[0]
        == before.offers
    )
    assert update_offers_and_ages(before, Turn(), {"cab.time": "9"}, {"inn.name": "Ash"}, INDEX)[0] == {
        "inn.name": "Ash"
    }


def test_neither_another_spelling_nor_an_inactive_domain_hides_a_value():
    slots = {"film.name": {"values": ["Paris Hotel", "St Johns"]}, "inn.city": {"values": ["paris", "St. John's"]}}
    generator = CandidateModel(CandidateConfig(), Schema.load({"slots": slots}), VOCABULARY, None).generator
    parsed_turn = generator.parse_turn(State(), Turn("a paris hotel or St. John's", domains=("inn",)))
    assert [spellings["inn.city"] for spellings in parsed_turn.slot_spellings] == ["St. John's", "paris"]


def test_batches_merge_similar_widths_and_fit_every_unbatched_shape():
    slots = {f"d{domain}.s{slot}": {} for domain, size in enumerate([3, 5, 12, 20, 70]) for slot in range(size)}
    shapes = ShapeBuckets(SchemaIndex(Schema.load({"slots": slots}), VOCABULARY))
    assert {shape.slot_count for shape in shapes.all} == {8, 16, 32, 110}
    assert {shape.slot_count for shape in shapes.batched} == {8, 32, 110}
    assert all(any(all(map(operator.ge, padded, shape)) for padded in shapes.batched) for shape in shapes.all)
