"""Turn featurization and packing: candidates, act features and delexicalized words."""

import numpy as np
import pytest

from gsat_jax import Act, Hypothesis, Schema, Turn
from gsat_jax.dialogue import Dialogue
from gsat_jax.models.published.config import PublishedConfig
from gsat_jax.models.published.features import BULK_SHAPE, TurnFeaturizer, apply_act_dropout, build_pack
from gsat_jax.models.published.vocabulary import build_vocabulary

SCHEMA = Schema.load(
    {"slots": {"food": {"values": ["Thai", "north indian"], "synonyms": {"Thai": ["siamese"]}}, "town": {}}}
)
TRAINING_TURN = Turn("food in town", "how about", (Act("offer"),), user_acts=(Act("inform"),))
VOCABULARY = build_vocabulary(PublishedConfig(), SCHEMA, [Dialogue("d", (TRAINING_TURN, TRAINING_TURN))], 1)


def featurize_turn(turn, **options):
    return TurnFeaturizer(PublishedConfig(**options), SCHEMA, VOCABULARY).featurize_turn(turn)


def list_candidate_values(turn, **options):
    return [candidate.value for candidate in featurize_turn(turn, **options).candidates]


def decode_words(utterance):
    return " ".join(VOCABULARY.words[word] for word in utterance.word_ids[1:])


def build_inform_acts(slot, *values, score=1.0):
    return tuple(Act("inform", slot, value, score) for value in values)


def test_the_users_values_come_first_by_score_then_the_systems_then_external_ones():
    turn = Turn(
        user_acts=build_inform_acts("town", "lima", score=0.2) + build_inform_acts("town", "Oslo", score=0.7),
        system_acts=(Act("offer", "town", "rome"), Act("offer", "town", "oslo")),
        candidates={"town": ("bonn", "ROME")},
    )
    assert list_candidate_values(turn) == ["Oslo", "lima", "rome", "bonn"]


def test_a_turn_reserves_one_position_for_a_previous_value():
    assert list_candidate_values(Turn(user_acts=build_inform_acts("town", *"abcdefgh")), max_candidates=4) == [
        "a",
        "b",
        "c",
    ]


@pytest.mark.parametrize("extended", [False, True])
def test_an_external_candidate_that_the_user_mentions_outranks_any_number_of_others(extended):
    turn = Turn("to town 977", candidates={"town": tuple(f"town {number}" for number in range(1000))})
    assert list_candidate_values(turn, extended=extended)[0] == "town 977"


def test_the_longest_of_values_with_a_common_prefix_is_matched():
    turn = Turn("new york or new", candidates={"town": ("new", "new york city", "new york")})
    _, user_text = TurnFeaturizer(PublishedConfig(), SCHEMA, VOCABULARY).annotate_utterances(turn)
    assert [(mention.value, mention.start, mention.end) for mention in user_text.mentions] == [
        ("new york", 0, 2),
        ("new", 3, 4),
    ]


def test_a_closed_slot_takes_only_its_values_in_their_spelling():
    assert list_candidate_values(
        Turn(user_acts=build_inform_acts("food", "martian", "SIAMESE", "thai", "dontcare"))
    ) == ["Thai"]


def test_values_are_delexicalized_in_both_utterances_and_slot_names_are_not():
    turn = Turn(
        "North Indian food in New York town",
        "how about new york",
        system_acts=(Act("offer", "town", "new york"),),
        user_acts=build_inform_acts("food", "north indian"),
    )
    features = featurize_turn(turn, extended=False)
    user, system = features.utterances
    assert decode_words(user) == "<value of food> food in <value of town> town"
    assert decode_words(system) == "how about <value of town>"
    town = next(candidate for candidate in features.candidates if candidate.normalized_value == "newyork")
    assert user.mention_ids[4] == system.mention_ids[3] == town.mention_id > 0


def test_only_the_extended_model_finds_the_schemas_values_in_any_hypothesis():
    turn = Turn(asr=(Hypothesis("tie food", 0.6), Hypothesis("siamese food", 0.3), Hypothesis("north indian", 0.1)))
    assert list_candidate_values(turn, hypotheses=1) == ["Thai", "north indian"]
    assert list_candidate_values(turn, extended=False) == []


def test_an_acts_score_is_a_feature_of_what_it_names():
    acts = (Act("inform", score=0.25), Act("inform", "town", score=0.5), Act("inform", "town", "oslo", 0.75))
    act_features = featurize_turn(
        Turn(user_acts=(*acts, Act("inform", "town", "dontcare", 0.125))), extended=False
    ).act_features
    inform = VOCABULARY.acts.index("user inform")
    features = act_features.turn, act_features.slots[1], act_features.candidates[1, 0], act_features.dontcare[1]
    assert [feature[inform] for feature in features] == [0.25, 0.5, 0.75, 0.125]


def test_packing_keeps_every_word_and_a_separator_between_utterances():
    turns = [featurize_turn(Turn("food " * length, "how " * (90 - length))) for length in range(0, 90, 7)]
    tokens = build_pack([turns], {}, BULK_SHAPE).tokens
    for number, turn in enumerate(turns):
        for utterance in turn.utterances:
            mask = (tokens.segment_ids == 2 * number + utterance.speaker) & (tokens.word_ids > 0)
            assert tokens.word_ids[mask].tolist() == utterance.word_ids
    are_adjacent = (tokens.word_ids[:, 1:] > 0) & (tokens.word_ids[:, :-1] > 0)
    assert not np.diff(tokens.segment_ids)[are_adjacent].any()


def test_act_dropout_masks_only_the_systems_acts():
    turn = Turn(system_acts=(Act("offer", "town", "rome"),), user_acts=build_inform_acts("town", "rome"))
    featurizer = TurnFeaturizer(PublishedConfig(), SCHEMA, VOCABULARY)
    act_features = build_pack([[featurizer.featurize_turn(turn)] * 64], {"rome": 0}, BULK_SHAPE).act_features
    act_features = apply_act_dropout(act_features, featurizer.index.system_act_columns, 0.5, np.random.default_rng(0))
    kept_fraction = act_features.candidates[:, 1, 0].mean(axis=0)
    assert kept_fraction[VOCABULARY.acts.index("user inform")] == 1
    assert 0.3 < kept_fraction[VOCABULARY.acts.index("system offer")] < 0.7
