"""G-SAT's input tokens and training examples."""

import numpy as np
import pytest

from gsat_jax import Act, Schema, Turn
from gsat_jax.dialogue import Dialogue, Labels
from gsat_jax.models.gsat.augmentation import build_confirmation_turn
from gsat_jax.models.gsat.config import GsatConfig
from gsat_jax.models.gsat.features import TokenFeatures, extract_questions, get_token_word
from gsat_jax.models.gsat.model import GsatModel
from gsat_jax.models.gsat.output_layout import KEEP, UNLISTED
from gsat_jax.models.lexicon import UNKNOWN

SCHEMA = Schema.load({"slots": {"eat.food": {"values": ["thai", "greek"]}, "stay.area": {"values": ["north"]}}})
REQUEST_ACTS = (Act("request", "x"),)


def build_model(*turns, **options):
    """Returns a model and its examples. Each of `turns` is (turn, the food that it sets), and becomes a dialogue."""
    dialogues = [Dialogue("d", (turn,), (Labels({"eat.food": (food,)} if food else {}),)) for turn, food in turns]
    config = GsatConfig(spelling_dim=4, template_rate=0, **options)
    model = GsatModel(config, SCHEMA, GsatModel.build_vocabulary(config, SCHEMA, dialogues, 1), None)
    return model, model.build_examples(dialogues)


@pytest.mark.parametrize(
    ("training_acts", "input_acts", "options", "expected"),
    [
        ((), (), {}, "sure . which food ?"),
        ((Act("greet"),), (), {}, "sure . which food ?"),
        (REQUEST_ACTS, REQUEST_ACTS, {}, "request x"),
        (REQUEST_ACTS, (), {}, "which food ?"),
        (REQUEST_ACTS, (Act("unknown"),), {}, "which food ?"),
        (REQUEST_ACTS, (), {"hide_acts_rate": 0}, ""),
    ],
)
def test_system_text_is_encoded_when_no_act_is_known(training_acts, input_acts, options, expected):
    model, _ = build_model((Turn("thai", "Sure. Which food?", training_acts), "thai"), **options)
    words = list(map(get_token_word, model.featurizer.tokenize_turn(Turn("", "Sure. Which food?", input_acts), "")))
    assert " ".join(words[1:-3]) == expected and set(words) <= set(model.vocabulary.words)


def test_questions_are_found_in_any_script():
    assert extract_questions("好的。哪个区？ Fine! ¿Dónde? Bye") == "哪个区？  ¿Dónde?"


def test_answers_to_a_confirmation_are_paired_with_every_value():
    confirming = (Act("confirm", "eat.food", "thai"),)
    turns = [(Turn("kyllä kiitos", "", confirming), "thai"), (Turn("ei kiitos", "", confirming), None)]
    pool, rng = build_model(*turns)[1][0].augmentation_pool, np.random.default_rng(0)
    assert pool.confirmation_answers == [
        [("kyllä", True), ("kyllä kiitos", True)],
        [("ei", False), ("ei kiitos", False)],
    ]
    assert not build_confirmation_turn(("ei", False), SCHEMA, rng).labels[0].informs
    accepted = [build_confirmation_turn(("kyllä", True), SCHEMA, rng) for _ in range(20)]
    acts = [dialogue.turns[0].system_acts[0] for dialogue in accepted]
    assert [dialogue.labels[0].informs for dialogue in accepted] == [{act.slot: act.value} for act in acts]
    assert {act.value for act in acts} == {"thai", "greek", "north"}


def test_a_turn_too_long_to_splice_is_featurized_unchanged():
    model, (example,) = build_model((Turn("thai " + "a" * 6000), "thai"), splice_rate=1, reword_rate=0)
    assert np.count_nonzero(model.featurize_example(example, np.random.default_rng(0)).rows[:, 0]) == 6


def test_a_label_that_the_slot_lacks_has_the_unlisted_target():
    model, (example,) = build_model((Turn("lao"), "lao"))
    accepted = model.featurize_example(example, np.random.default_rng(0)).accepted
    assert accepted[model.output_layout.get_output_index("eat.food", UNLISTED)]


def test_a_hidden_value_is_neither_matched_nor_a_target():
    model, (example,) = build_model((Turn("thai"), "thai"), unlisted_rate=1, reword_rate=0, splice_rate=0)
    layout, featurized = model.output_layout, model.featurize_example(example, np.random.default_rng(0))
    assert np.flatnonzero(featurized.hidden_mask).tolist() == [layout.get_output_index("eat.food", "thai")]
    assert layout.get_value_id("eat.food", "thai") not in TokenFeatures.from_rows(featurized.rows).value_ids
    assert featurized.accepted[layout.get_output_index("eat.food", UNLISTED)]
    assert not (featurized.accepted & featurized.hidden_mask).any()


def test_a_number_is_replaced_only_by_one_that_the_slot_lacks():
    schema = Schema.load({"slots": {"size": {"values": list(range(1, 20))}}})
    config = GsatConfig(spelling_dim=4, template_rate=0, unlisted_rate=1, reword_rate=0, splice_rate=0)
    dialogues = [Dialogue("d", (Turn("for 1"),), (Labels({"size": ("1",)}),))]
    model = GsatModel(config, schema, GsatModel.build_vocabulary(config, schema, dialogues, 1), None)
    (example,), rng = model.build_examples(dialogues), np.random.default_rng(0)
    unlisted_index = model.output_layout.get_output_index("size", UNLISTED)
    seen = set()
    for featurized in (model.featurize_example(example, rng) for _ in range(100)):
        seen.add((bool(featurized.accepted[unlisted_index]), bool(featurized.rows[4, 0] == UNKNOWN)))
    assert seen == {(True, True), (False, False)}


def test_negation_words_are_mined_in_any_language_and_used_in_examples():
    turns = [(Turn(f"ei {food}"), None) for food in ("thai", "greek", "thai")]
    turns += [(Turn("haluan greek"), "greek"), (Turn("ei kiitos paljon"), None)]
    model, examples = build_model(*turns, reword_rate=1, splice_rate=0, misspell_rate=0, unlisted_rate=0)
    pool = examples[0].augmentation_pool
    assert (set(pool.negation_words), set(pool.filler_words)) == ({"ei"}, {"haluan", "kiitos", "paljon"})
    negation_id, rng, seen = model.vocabulary.words.index("ei") + 2, np.random.default_rng(0), set()
    for example in (model.featurize_example(examples[-1], rng) for _ in range(50)):
        seen.add(
            (
                negation_id in example.rows[:, 0],
                bool(example.accepted[model.output_layout.get_output_index("eat.food", "greek")]),
            )
        )
    assert seen == {(True, False), (False, True)}


def test_acts_that_ask_for_a_slot_or_propose_a_value_are_not_statements():
    prompts = (Act("ask", "eat.food"), Act("suggest", "eat.food", "thai"), Act("confirm", "stay.area", "north"))
    _, (example,) = build_model((Turn("yes", "", (*prompts, Act("greet"), Act("tell", "stay.area", "north"))), "thai"))
    assert example.augmentation_pool.statement_act_names == ["greet", "tell"]


@pytest.mark.parametrize(("rate", "expected"), [(0, set()), (1, {"before", "after"})])
def test_statement_acts_are_inserted_around_a_request_and_keep_the_targets(rate, expected):
    turns = [(Turn("thai", "", (Act("request", "eat.food"),)), "thai"), (Turn("hi", "", (Act("greet"),)), None)]
    model, (example, _) = build_model(*turns, insert_acts_rate=rate, reword_rate=0, splice_rate=0, unlisted_rate=0)
    greet_id, request_id = (model.vocabulary.words.index(word) + 2 for word in ("greet", "request"))
    rng, positions = np.random.default_rng(0), set()
    for featurized in (model.featurize_example(example, rng) for _ in range(20)):
        word_ids = featurized.rows[:, 0]
        (request_index,) = np.flatnonzero(word_ids == request_id)
        positions.update(
            "before" if index < request_index else "after" for index in np.flatnonzero(word_ids == greet_id)
        )
        accepted_names = {model.output_layout.names[index] for index in np.flatnonzero(featurized.accepted)}
        assert accepted_names == {("eat.food", "thai"), ("stay.area", KEEP)}
    assert positions == expected


def test_an_unscored_turn_is_no_example_but_gives_the_previous_state():
    labels = (Labels({"eat.food": ("thai",)}, scored=False), Labels({"eat.food": ("thai",)}))
    model, _ = build_model((Turn("thai"), "thai"))
    (example,) = model.build_examples([Dialogue("d", (Turn("hello"), Turn("thanks")), labels)])
    assert (example.dialogue.turns, example.dialogue.labels[0].informs) == ((Turn("thanks"),), {})
    assert example.filled_slots == ("eat.food",)
