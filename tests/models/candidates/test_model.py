"""End-to-end tests of a candidate-set tracker that was trained on state labels only."""

import json
import unicodedata
from collections import Counter

import jax
import msgspec
import numpy as np
import pytest

from data_pipeline.folder import read_folder
from gsat_jax import Act, Hypothesis, Schema, State, Tracker, Turn
from gsat_jax.dialogue import Dialogue, Labels
from gsat_jax.models.candidates.candidate_generation import PADDING, Candidate
from gsat_jax.models.candidates.examples import build_examples
from gsat_jax.models.candidates.shapes import select_shape
from gsat_jax.models.serialization import load_model, save_model


def run_turns(tracker, *exchanges, state=None):
    state = state or tracker.start()
    for system, user in exchanges:
        state = State.from_json(tracker.update(state, user, system=system).to_json())
    return state


def remove_scores(state):
    changes = tuple(msgspec.structs.replace(change, score=0.0) for change in state.changes)
    return msgspec.structs.replace(state, scores={}, changes=changes)


@pytest.fixture
def hotel_state(tracker):
    return run_turns(tracker, ("which area?", "the docks"), ("how about Zuli Parn?", "yes, book it"))


@pytest.fixture
def taxi_state(tracker, hotel_state):
    return run_turns(
        tracker, ("anything else?", "a taxi from Oskerby to Wend"), ("when?", "at 9:15"), state=hotel_state
    )


def test_open_slots_choose_this_tracker_and_it_learns_them(launch, trips_directory, trips_workdir):
    assert json.loads((trips_workdir / "model/model.json").read_text())["tracker"] == "candidates"
    metrics = json.loads(
        launch("evaluate", f"--model={trips_workdir}/model", f"--data={trips_directory}", "--split=test")
    )
    assert metrics["joint_goal"] > 0.9 and metrics["turn_request"] > 0.95


@pytest.mark.parametrize("user", ["a taxi from Oskerby to Wend Hall", "a taxi to Wend Hall from Oskerby"])
def test_two_slots_of_one_type_take_unseen_values_as_the_user_spelt_them(tracker, hotel_state, user):
    state = run_turns(tracker, ("anything else?", user), state=hotel_state)
    assert state.values == {**hotel_state.values, "taxi.from": "Oskerby", "taxi.to": "Wend Hall"}


def test_an_offer_in_the_system_text_is_used_only_once_accepted(tracker):
    state = run_turns(tracker, ("which area?", "the north"), ("how about Orvel?", "no, another"))
    state = run_turns(tracker, ("how about Zuli Parn?", "what is their phone?"), state=state)
    assert (state.values, state.requests) == ({"hotel.area": "north"}, ("hotel.phone",))
    state = run_turns(tracker, ("it is 555", "yes, book it"), state=state)
    assert (state.values["hotel.name"], state.requests) == ("Zuli Parn", ())


def test_an_offer_in_an_unknown_act_is_stored(tracker):
    state = run_turns(tracker, ("which area?", "the north"))
    state = tracker.update(state, "what is their phone?", system_acts=[Act("offer", "hotel.name", "Zuli Parn")])
    assert run_turns(tracker, ("it is 555", "yes, book it"), state=state).values["hotel.name"] == "Zuli Parn"


def test_a_value_comes_from_another_slot_even_if_the_application_set_it(tracker, hotel_state):
    state = run_turns(
        tracker, ("anything else?", "a taxi from Wend to that hotel"), state=hotel_state.set("hotel.name", "Ely")
    )
    assert state.values["taxi.to"] == "Ely"


def test_a_value_is_corrected_or_cleared(tracker, taxi_state):
    assert run_turns(tracker, ("done", "no, go to Tarn instead"), state=taxi_state).values == {
        **taxi_state.values,
        "taxi.to": "Tarn",
    }
    assert (
        run_turns(tracker, ("done", "forget the time"), state=taxi_state).values == taxi_state.clear("taxi.time").values
    )


def test_update_does_not_mutate_the_input_state(tracker, taxi_state):
    saved = taxi_state.to_json()
    assert tracker.update(taxi_state, "no, go to Tarn instead", system="done").scores != State.from_json(saved).scores
    assert taxi_state.to_json() == saved


def test_an_uncertain_turn_scales_a_slots_previous_scores_equally(trips_workdir, hotel_state, tmp_path):
    save_model(load_model(trips_workdir / "model")._replace(temperature=4.0), tmp_path / "uncertain")
    scores = hotel_state.scores | {"hotel.name": {"Zuli Parn": 0.5, "Ely": 0.3, "Tarn": 0.15}}
    before = msgspec.structs.replace(hotel_state, scores=scores)
    after = Tracker.load(tmp_path / "uncertain").update(before, "at 9:15", system="when?").scores["hotel.name"]
    assert 0 < after["Ely"] < 0.29 and after["Tarn"] == pytest.approx(after["Ely"] / 2)


def test_only_the_schema_changes_the_spelling_of_a_value(tracker, taxi_state):
    assert taxi_state.values["taxi.time"] == "9:15"  # the training labels have "09:15"
    for name in ("The RITZ", "ritzy"):
        state = run_turns(tracker, ("which area?", "any will do"), ("", f"a room at {name} please"))
        assert state.values == {"hotel.area": "dontcare", "hotel.name": "The Ritz"}


def test_the_model_directory_has_no_training_label(trips_directory, trips_workdir):
    names = Counter(
        value for dialogue in read_folder(trips_directory).split("train") for _, value in dialogue.list_values()
    )
    stored = (trips_workdir / "model/model.json").read_text().lower()
    rare_names = [name.lower() for name, count in names.items() if count == 1 and len(name) > 12]
    assert len(rare_names) > 50 and not [name for name in rare_names if name in stored]
    assert load_model(trips_workdir / "model").model.vocabulary.values == {}


def test_labels_stored_by_format_1_are_never_returned(trips_workdir, hotel_state):
    model, params, _ = load_model(trips_workdir / "model")
    vocabulary = msgspec.structs.replace(model.vocabulary, values={"taxi.to": ("Wendover Hall", "oskerby", "a.b@c.de")})
    predictor = type(model)(model.config, model.schema, vocabulary, None).build_predictor(params, 1.0)
    for name in ("Wendovr Hall", "OSKERBY", "A.b@c.de"):
        text = f"a taxi from Ely to {name}"
        for turn in (Turn(text, "anything else?"), Turn(asr=(Hypothesis("a taxi", 0.6), Hypothesis(text, 0.4)))):
            values = predictor.list_candidates(hotel_state, turn)["taxi.to"] - {
                "dontcare",
                *hotel_state.values.values(),
            }
            assert name in values and all(value in f"{text} anything else?" for value in values)


def test_more_than_32_host_candidates_give_the_same_scores(trips_workdir, tracker, hotel_state):
    model, turn = (
        load_model(trips_workdir / "model").model,
        Turn("a taxi from the ritz to that hotel", "anything else?"),
    )
    parsed_turn, (frame,) = model.generator.parse_turn(hotel_state, turn), model.schema_index.get_frames(turn)
    shape = select_shape(model.shapes.all, parsed_turn, frame)
    expected = tracker._predictor.predict_frame(
        model.featurizer.featurize(hotel_state, parsed_turn, frame, shape)
    ).slots
    padding = [Candidate("", PADDING, score=0.0)] * 31  # the real candidates then straddle two words of the bit set
    shifted = parsed_turn._replace(
        candidates=padding + parsed_turn.candidates,
        keys=[""] * 31 + parsed_turn.keys,
        slot_spellings=[{}] * 31 + parsed_turn.slot_spellings,
    )
    actual = tracker._predictor.predict_frame(
        model.featurizer.featurize(hotel_state, shifted, frame, shape._replace(candidate_count=64))
    ).slots
    np.testing.assert_allclose(np.sort(actual)[:, -12:], np.sort(expected)[:, -12:], atol=1e-5)


def test_given_user_acts_work(tracker, hotel_state):
    state = tracker.update(hotel_state, "", user_acts=[Act("inform", "taxi.to", "Tarn"), Act("request", "taxi.fare")])
    assert (state.values, state.requests) == ({**hotel_state.values, "taxi.to": "Tarn"}, ("taxi.fare",))


def test_an_external_candidate_gives_its_spelling(tracker):
    state = tracker.update(tracker.start(), "a room at st ives please", candidates={"hotel.name": ["Elm", "St. Ives"]})
    assert state.values == {"hotel.name": "St. Ives"}


@pytest.mark.parametrize("domains", [["hotel"], []])
def test_inactive_domains_keep_their_state(tracker, taxi_state, domains):
    after = tracker.update(taxi_state, "no, go to Tarn instead", system="done", domains=domains)
    for slot in ("taxi.from", "taxi.to", "taxi.time"):
        assert (after.values[slot], after.scores[slot]) == (taxi_state.values[slot], taxi_state.scores[slot])


def test_both_unicode_forms_give_one_state(tracker):
    states = [
        tracker.update(State(), unicodedata.normalize(form, "a room at Séville please")) for form in ("NFC", "NFD")
    ]
    assert states[0].scores == states[1].scores and states[0].values == states[1].values == {"hotel.name": "Séville"}
    assert [state.changes[0].span for state in states] == [(10, 17), (10, 18)]


@pytest.mark.slow
def test_track_matches_update(tracker, trips_directory):
    dialogues = [dialogue.turns for dialogue in read_folder(trips_directory).split("train")] + [()] * 20
    for turns, states in zip(dialogues, tracker.track(dialogues), strict=True):
        state = tracker.start()
        for turn, tracked in zip(turns, states, strict=True):
            state = tracker.step(state, turn)
            assert remove_scores(state) == remove_scores(tracked)
            for slot in state.values:
                assert state.scores[slot] == pytest.approx(tracked.scores[slot], abs=1e-4)
            assert all(sum(scores.values()) <= 1 + 1e-5 for scores in state.scores.values())


def test_padding_changes_nothing(trips_workdir, tracker, hotel_state):
    model, predictor = load_model(trips_workdir / "model").model, tracker._predictor
    turn = Turn("a taxi from Oskerby to that hotel", "anything else?")
    parsed_turn, (frame,) = model.generator.parse_turn(hotel_state, turn), model.schema_index.get_frames(turn)
    small = select_shape(model.shapes.all, parsed_turn, frame)
    large = small._replace(
        token_count=small.token_count + 7,
        slot_count=small.slot_count + 2,
        requestable_count=small.requestable_count + 1,
    )
    small_prediction, large_prediction = (
        predictor.predict_frame(model.featurizer.featurize(hotel_state, parsed_turn, frame, item))
        for item in (small, large)
    )
    np.testing.assert_allclose(small_prediction.slots, large_prediction.slots[: small.slot_count], atol=1e-5)
    np.testing.assert_allclose(
        small_prediction.requests, large_prediction.requests[: small.requestable_count], atol=1e-4
    )


@pytest.mark.slow
def test_new_slots_need_no_parameters_and_have_no_effect_while_inactive(trips_workdir, tracker, hotel_state):
    extra = {f"shop{n // 4}.item{n}": {} for n in range(40)} | {"cab.from": {}, "cab.to": {}}
    extended_tracker = Tracker.load(
        trips_workdir / "model", Schema.load({"slots": msgspec.to_builtins(tracker.schema.slots) | extra})
    )
    turn = {"user": "a taxi from Oskerby to Wend", "system": "anything else?"}
    states = [item.update(hotel_state, **turn, domains=["taxi"]) for item in (tracker, extended_tracker)]
    assert states[0].values == states[1].values and states[0].scores["taxi.to"] == pytest.approx(
        states[1].scores["taxi.to"], abs=1e-4
    )
    assert extended_tracker.update(hotel_state, **turn, domains=["cab"]).values == {
        **hotel_state.values,
        "cab.from": "Oskerby",
        "cab.to": "Wend",
    }


@pytest.mark.slow
def test_a_large_schemas_tables_are_not_compiled_into_each_program(trips_workdir):
    slots = {f"shop{n // 4}.item{n}": {} for n in range(1000)}
    model, params, _ = load_model(trips_workdir / "model", Schema.load({"slots": slots}))
    program = model.build_predictor(params, 1.0).get_programs(State(), Turn("hello", domains=("shop0",)))["update"]
    [(*arguments, _)] = program.calls()
    assert [array.shape for array in arguments] == [(1 + len(slots), 3, model.config.spelling_dim)]


@pytest.mark.slow
def test_attention_is_on_the_users_words(tracker, hotel_state):
    attention = tracker.attention(hotel_state, Turn("a taxi to Wend", "anything else?"))
    assert attention.words == ("a", "taxi", "to", "Wend") and attention.weights.keys() == tracker.schema.slots.keys()
    assert all(len(weights) == 4 and 0 <= sum(weights) <= 1.001 for weights in attention.weights.values())


@pytest.mark.slow
def test_after_warm_up_no_turn_compiles(tracker, hotel_state, caplog):
    tracker.warm_up()
    with jax.log_compiles():
        for words in (0, 20, 40, 200, 2_000, 10_000):
            tracker.update(hotel_state, "a," * (words // 2), system="north " * (words // 6))
        tracker.update(
            hotel_state, "," * 10_000, system="," * 10_000, candidates={"taxi.to": list(map(str, range(999)))}
        )
    assert not caplog.records


@pytest.mark.slow
def test_fine_tuning_takes_a_new_slot_and_keeps_the_old(launch, trips_directory, trips_workdir, tmp_path, hotel_state):
    (data := tmp_path / "data").mkdir()
    for file in trips_directory.iterdir():
        (data / file.name).write_text(file.read_text().replace("taxi.time", "taxi.pickup").replace("forget", "drop"))
    launch("train", f"--init={trips_workdir}/model", f"--data={data}", f"--workdir={tmp_path}/run", "--epochs=3")
    exchanges = ("anything else?", "a taxi from Oskerby to Wend"), ("when?", "at 9:15")
    state = run_turns(Tracker.load(tmp_path / "run/model"), *exchanges, state=hotel_state)
    assert state.values == {**hotel_state.values, "taxi.from": "Oskerby", "taxi.to": "Wend", "taxi.pickup": "9:15"}


def test_an_unscored_turn_is_no_example_and_still_gives_the_next_turn_its_state(trips_workdir):
    schema_index = load_model(trips_workdir / "model").model.schema_index
    state = {next(iter(schema_index.schema.slots)): ("Ely",)}
    dialogue = Dialogue("", (Turn("Ely"), Turn("thanks")), (Labels(state, scored=False), Labels(state)))
    (example,) = build_examples(dialogue, schema_index)
    assert example.turn.user == "thanks" and list(example.before.values.values()) == ["Ely"]


def test_embedding_only_some_names_gives_them_the_same_embeddings(trips_workdir):
    model, params, _ = load_model(trips_workdir / "model")
    expected, actual = (
        model._network.apply({"params": params}, model._tables, name_ids, method="embed_schema").names
        for name_ids in (None, np.array([2, 0, 2]))
    )
    np.testing.assert_allclose(actual[:3], [expected[0], 0 * expected[1], expected[2]], atol=1e-5)
