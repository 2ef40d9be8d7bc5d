"""Simulates a scripted system and a random user. The user's sampled choices are the labels."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from data_pipeline.quickstart import phrasings
from data_pipeline.quickstart.phrasings import Phrasings
from gsat_jax.dialogue import Act, Dialogue, Labels, Turn
from gsat_jax.text.normalization import DONTCARE

_HELD_OUT_PROBABILITY = 0.4
"""The probability that dev or test samples one of its own phrasings, if it has any."""


class _SystemTurn(NamedTuple):
    text: str = ""
    acts: tuple[Act, ...] = ()


class _UserTurn(NamedTuple):
    text: str
    informs: dict[str, str]
    requests: tuple[str, ...] = ()


def simulate_dialogues(split: str, dialogue_count: int) -> tuple[Dialogue, ...]:
    """Returns `dialogue_count` dialogues, with the name of `split` as the random seed."""
    simulator = _Simulator(split)
    dialogues = []
    for number in range(1, dialogue_count + 1):
        state: dict[str, str] = {}
        turns, labels = [], []
        for system_turn, user_turn in simulator.generate_turns(state):
            state.update(user_turn.informs)
            turns.append(Turn(user_turn.text, system_turn.text, system_turn.acts))
            labels.append(
                Labels({slot: (value,) for slot, value in state.items()}, user_turn.requests, user_turn.informs)
            )
        dialogues.append(Dialogue(f"{split}-{number}", tuple(turns), tuple(labels)))
    return tuple(dialogues)


class _Simulator:
    def __init__(self, split: str) -> None:
        self._split = split
        self._random = random.Random(split)

    def generate_turns(self, state: dict[str, str]) -> Iterator[tuple[_SystemTurn, _UserTurn]]:
        """Yields the turns of one dialogue. The caller must update `state` after each turn."""
        if self._sample_bernoulli(0.15):
            yield _SystemTurn(), _UserTurn(self._sample_phrasing(phrasings.SMALL_TALK), {})
        if self._sample_bernoulli(0.7):
            welcome = (
                _SystemTurn(self._sample_phrasing(phrasings.WELCOME), (Act("welcome"),))
                if self._sample_bernoulli(0.4)
                else _SystemTurn()
            )
            yield welcome, self._generate_inform(self._random.choice(list(phrasings.VALUES)), state)
        for slot in self._random.sample(list(phrasings.VALUES), len(phrasings.VALUES)):
            if slot not in state and self._sample_bernoulli(0.25):
                yield self._generate_confirmation(slot)
            if slot not in state and self._sample_bernoulli(0.85):
                yield (
                    _SystemTurn(self._sample_phrasing(phrasings.REQUEST[slot]), (Act("request", slot),)),
                    self._generate_answer(slot, state),
                )
        while self._sample_bernoulli(0.35) and (filled_slots := [slot for slot in state if state[slot] != DONTCARE]):
            yield self._generate_goal_change(self._random.choice(filled_slots), state)
        system_turn = self._generate_offer()
        while self._sample_bernoulli(0.55):
            yield (
                system_turn,
                _UserTurn(self._sample_phrasing(phrasings.SMALL_TALK), {})
                if self._sample_bernoulli(0.15)
                else self._generate_request(phrasings.ASK),
            )
            system_turn = _SystemTurn(self._sample_phrasing(phrasings.REQUEST_MORE), (Act("reqmore"),))
        yield system_turn, _UserTurn(self._sample_phrasing(phrasings.BYE), {})

    def _generate_inform(self, slot: str, state: dict[str, str]) -> _UserTurn:
        """Returns a turn that informs `slot`, and at random also other slots and requests."""
        informs = {
            name: self._sample_value(name) for name in phrasings.VALUES if name == slot or self._sample_bernoulli(0.4)
        }
        words = [
            self._generate_value_phrase(name, informs[name]) for name in ("price range", "food") if name in informs
        ]
        words += [
            self._sample_phrasing(phrasings.NOUN),
            *([self._generate_value_phrase("area", informs["area"])] if "area" in informs else []),
        ]
        text = self._sample_phrasing(phrasings.INFORM).format(" ".join(words))
        if (
            unset_slots := [name for name in phrasings.VALUES if name not in informs | state]
        ) and self._sample_bernoulli(0.15):
            dontcare_slot = self._random.choice(unset_slots)
            text = f"{text.rstrip('?')}, {self._generate_dontcare_phrase(dontcare_slot)}"
            informs[dontcare_slot] = DONTCARE
        if self._sample_bernoulli(0.25):
            request = self._generate_request(phrasings.AND_ASK)
            return _UserTurn(f"{text.rstrip('?')}, {request.text}", informs, request.requests)
        return _UserTurn(text, informs)

    def _generate_answer(self, slot: str, state: dict[str, str]) -> _UserTurn:
        if self._sample_bernoulli(0.25):
            text = (
                self._sample_phrasing(phrasings.DONTCARE_ANSWER)
                if self._sample_bernoulli(0.7)
                else self._generate_dontcare_phrase(slot)
            )
            return _UserTurn(text, {slot: DONTCARE})
        if self._sample_bernoulli(0.05):
            return _UserTurn(self._sample_phrasing(phrasings.SMALL_TALK), {})
        if self._sample_bernoulli(0.4):
            return self._generate_inform(slot, state)
        value = self._sample_value(slot)
        phrase = (
            self._generate_value_phrase(slot, value)
            if self._sample_bernoulli(0.5)
            else self._sample_phrasing(phrasings.VALUES[slot][value])
        )
        return _UserTurn(self._sample_phrasing(phrasings.ANSWER).format(phrase), {slot: value})

    def _generate_confirmation(self, slot: str) -> tuple[_SystemTurn, _UserTurn]:
        value = self._sample_value(slot)
        system_turn = _SystemTurn(
            self._sample_phrasing(phrasings.CONFIRM).format(value), (Act("confirm", slot, value),)
        )
        if self._sample_bernoulli(0.55):
            return system_turn, _UserTurn(self._sample_phrasing(phrasings.YES), {slot: value})
        if self._sample_bernoulli(0.5):
            return system_turn, _UserTurn(self._sample_phrasing(phrasings.NO), {})
        other_value = self._sample_value(slot, excluded_value=value)
        return system_turn, _UserTurn(
            self._sample_phrasing(phrasings.NO_BUT).format(self._generate_value_phrase(slot, other_value)),
            {slot: other_value},
        )

    def _generate_goal_change(self, slot: str, state: dict[str, str]) -> tuple[_SystemTurn, _UserTurn]:
        old, new = state[slot], self._sample_value(slot, excluded_value=state[slot])
        no_match = _SystemTurn(self._sample_phrasing(phrasings.NO_MATCH).format(old), (Act("no_match", slot, old),))
        text = self._sample_phrasing(phrasings.CHANGE).format(
            old=self._generate_value_phrase(slot, old), new=self._generate_value_phrase(slot, new)
        )
        return no_match if self._sample_bernoulli(0.5) else self._generate_offer(), _UserTurn(text, {slot: new})

    def _generate_offer(self) -> _SystemTurn:
        name = self._sample_phrasing(phrasings.RESTAURANT)
        return _SystemTurn(self._sample_phrasing(phrasings.OFFER).format(name), (Act("offer", "name", name),))

    def _generate_request(self, templates: Phrasings) -> _UserTurn:
        requests = tuple(self._random.sample(list(phrasings.REQUESTABLE), 2 if self._sample_bernoulli(0.3) else 1))
        phrase = " and ".join(self._sample_phrasing(phrasings.REQUESTABLE[name]) for name in requests)
        return _UserTurn(self._sample_phrasing(templates).format(phrase), {}, requests)

    def _generate_dontcare_phrase(self, slot: str) -> str:
        return self._sample_phrasing(phrasings.DONTCARE_WITH_SLOT).format(
            self._sample_phrasing(phrasings.SLOT_NAMES[slot])
        )

    def _generate_value_phrase(self, slot: str, value: str) -> str:
        word = self._sample_phrasing(phrasings.VALUES[slot][value])
        return self._sample_phrasing(phrasings.IN_AREA).format(word) if slot == "area" else word

    def _sample_value(self, slot: str, excluded_value: str | None = None) -> str:
        return self._random.choice([value for value in phrasings.VALUES[slot] if value != excluded_value])

    def _sample_phrasing(self, templates: Phrasings) -> str:
        held_out = templates._asdict().get(self._split)
        choices = held_out if held_out and self._sample_bernoulli(_HELD_OUT_PROBABILITY) else templates.common
        return self._random.choice(choices.split("|"))

    def _sample_bernoulli(self, probability: float) -> bool:
        return self._random.random() < probability
