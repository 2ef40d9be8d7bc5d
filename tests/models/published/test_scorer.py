"""The candidate set update, against a plain-Python reference implementation."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gsat_jax.models.published.scorer import EMPTY, Belief, get_distribution, update_candidate_set

SET_SIZE = 5
value_ids = st.integers(0, 11)
score_tables = st.dictionaries(
    value_ids, st.integers(0, 12).map(lambda sixtyfourths: sixtyfourths / 64), max_size=SET_SIZE
)
new_id_lists = st.lists(value_ids, max_size=SET_SIZE, unique=True)
deterministic = settings(derandomize=True, deadline=None, max_examples=300, database=None)
jitted_update = jax.jit(update_candidate_set)


def pad_items(items, padding, dtype):
    return np.array([*items, *[padding] * (SET_SIZE - len(items))], dtype)


def build_belief(previous_scores):
    return Belief(
        pad_items(previous_scores, EMPTY, np.int32),
        pad_items(previous_scores.values(), 0, np.float32),
        np.array(0.0625, np.float32),
    )


def run_update(previous_scores, new_ids):
    after = jitted_update(build_belief(previous_scores), pad_items(new_ids, EMPTY, np.int32))
    return list(zip(after.value_ids.tolist(), after.scores.tolist(), strict=True))


def run_reference_update(previous_scores, new_ids):
    rest = sorted(previous_scores.keys() - set(new_ids), key=lambda value: (-previous_scores[value], value))
    return [(value, previous_scores.get(value, 0.0)) for value in [*new_ids, *rest][:SET_SIZE]]


@deterministic
@given(score_tables, new_id_lists)
def test_order_scores_and_padding_match_the_reference(previous_scores, new_ids):
    expected = run_reference_update(previous_scores, new_ids)
    assert run_update(previous_scores, new_ids) == expected + [(EMPTY, 0.0)] * (SET_SIZE - len(expected))


@deterministic
@given(score_tables, new_id_lists)
def test_the_set_is_filled_to_capacity_without_duplicates(previous_scores, new_ids):
    members = [value for value, _ in run_update(previous_scores, new_ids) if value != EMPTY]
    assert len(set(members)) == len(members) == min(SET_SIZE, len({*previous_scores, *new_ids}))


@deterministic
@given(score_tables, new_id_lists)
def test_no_evicted_value_outscores_one_that_stays(previous_scores, new_ids):
    members = {value for value, _ in run_update(previous_scores, new_ids)}
    stayed = previous_scores.keys() & (members - set(new_ids))
    assert all(
        previous_scores[evicted] <= previous_scores[kept]
        for evicted in previous_scores.keys() - members
        for kept in stayed
    )


def test_a_rounding_error_does_not_decide_a_tie():
    assert run_update({4: 0.1 + 1e-7, 2: 0.1}, [7, 8, 9, 10])[-1][0] == 2


def test_null_has_the_remaining_probability():
    assert get_distribution(build_belief({3: 0.5, 1: 0.25})).tolist() == [0.5, 0.25, 0, 0, 0, 0.0625, 0.1875]
