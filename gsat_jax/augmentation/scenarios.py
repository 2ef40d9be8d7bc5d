"""What a generated turn can do. Each scenario sets the system's part, and adds the user's sentences and labels."""

import functools
from collections.abc import Callable, Mapping

from gsat_jax.augmentation.slot_profiles import SlotProfile
from gsat_jax.augmentation.training_samples import SystemTurn
from gsat_jax.augmentation.turn_builder import InfeasibleTurnError, Segment, TurnBuilder
from gsat_jax.augmentation.value_sampling import SampledValue
from gsat_jax.dialogue import Act
from gsat_jax.text.normalization import DONTCARE

Scenario = Callable[[TurnBuilder], None]

_DONTCARE = SampledValue(DONTCARE, "")
_CHOSEN_INDICES = {  # for each section, the chosen index by the number of options
    "choose_first": {2: 0, 3: 0},
    "choose_second": {2: 1, 3: 1},
    "choose_third": {3: 2},
    "choose_last": {2: 1, 3: 2},
    "choose_middle": {3: 1},
}


def add_template(builder: TurnBuilder, section: str, profile: SlotProfile, old: SampledValue | None = None) -> None:
    """Adds a sentence of `section` about `profile`: it sets each {value}, and rejects {old} and {other}.

    `old` defaults to a sample. A placeholder with a digit is about another slot.
    """
    parts = builder.expand_template(profile, section)
    names, profiles, fillers = parts[1::2], {"": profile}, {}
    for name in sorted(set(names)):  # each {old} precedes its {value}, which must differ from it
        suffix = name[-1] if name[-1].isdigit() else ""
        owner = profiles[suffix] = profiles.get(suffix) or builder.sample_slot()
        if name.startswith(("old", "other")):
            value = old if old and name == "old" else builder.sample_old_value(owner, 0.75 * (name != "other"))
            segments = builder.reject_value(owner, value)
        elif name.startswith("value"):
            value = builder.sample_value(owner, must_be_allowed="old" in names and owner is profile)
            segments = builder.set_value(owner, value)
        else:
            continue
        fillers[name] = segments if f"slot{suffix}" in names else builder.add_context(owner, value, segments)
    slots = {f"slot{suffix}": owner for suffix, owner in profiles.items()}
    builder.add_sentence(builder.fill_template(parts, fillers, **slots))


def add_plain_sentence(builder: TurnBuilder, section: str, *, is_first: bool = False) -> None:
    """Adds a sentence of a `section` that has no placeholders."""
    builder.add_sentence([Segment(builder.library.sample_text(section, builder.rng))], is_first=is_first)


def add_incidental_mention(builder: TurnBuilder, *, is_first: bool = False) -> None:
    """Adds a sentence that mentions a value and changes nothing."""
    profile = builder.sample_choice([profile for profile in builder.profiles if not profile.booleans])
    section = f"distractors.{profile.kind}"
    if section not in builder.library.sections or builder.rng.random() < (0.6 if profile.slot.closed else 0.3):
        section = "incidental"
    is_similar_spelling = profile.similar_spellings and builder.rng.random() < 0.25
    text = builder.rng.choice(profile.similar_spellings) if is_similar_spelling else builder.sample_value(profile).text
    fillers = {"old": [Segment(text, "")]}
    builder.add_sentence(builder.fill_template(builder.expand_template(profile, section), fillers), is_first=is_first)


def _request_slot(builder: TurnBuilder, profile: SlotProfile) -> None:
    """Makes the system ask for `profile`, in the words of the training data or of the library."""
    rng, acts, section = builder.rng, (Act("request", profile.name),), f"questions.{profile.wording_kind}"
    if profile.questions and rng.random() < 0.5:
        builder.system = rng.choice(profile.questions)
    elif section in builder.library.sections and rng.random() < 0.5:
        builder.set_system_turn(section, acts, {})
    else:
        builder.set_system_turn("system_request", acts, {}, slot=profile)
    builder.focus.add(profile.name)


def _set_any_context(builder: TurnBuilder, profile: SlotProfile | None = None) -> None:
    """Sets a system turn that does not decide the meaning of the user's: none, an open question, or a request."""
    draw = builder.rng.random()
    if draw < 0.22:
        builder.set_system_turn("system_open", builder.rng.choice([(), (Act("reqmore"),)]), {})
    elif draw < 0.38 and profile:
        _request_slot(builder, profile)
    elif draw < 0.58:
        if not (other := builder.rng.choice(builder.profiles)).booleans:
            _request_slot(builder, other)
    elif draw < 0.63 and not (other := builder.rng.choice(builder.profiles)).booleans:
        builder.set_system_turn("system_statement", (), {"old": builder.sample_old_value(other, 0.9).text}, slot=other)


def _get_system_spelling(profile: SlotProfile, value: SampledValue) -> str:
    """Returns `value` as the system says it: without a user's typo or synonym, but in words if it is typed."""
    return value.text if profile.slot.is_restricted else value.label


def _propose_value(builder: TurnBuilder) -> tuple[SlotProfile, SampledValue]:
    """Makes the system confirm or offer a value, and returns its slot and that value."""
    profile, act = builder.sample_slot(), builder.rng.choice(("confirm", "offer"))
    value = builder.sample_old_value(profile, 0.5 if act == "confirm" else 0.0)
    if not value.is_allowed:
        raise InfeasibleTurnError
    value = value._replace(text=_get_system_spelling(profile, value))
    text = "".join(segment.text for segment in builder.add_context(profile, value, [Segment(value.text)]))
    builder.set_system_turn(f"system_{act}", [Act(act, profile.name, value.label)], {"value": text}, slot=profile)
    builder.focus.add(profile.name)
    return profile, value


def _define_statement(section: str, **conditions: bool) -> Scenario:
    """Returns the scenario of a sentence of `section`, in any context, about a slot that meets `conditions`."""

    def add_statement(builder: TurnBuilder) -> None:
        profile = builder.sample_slot(**conditions)
        _set_any_context(builder, profile)
        add_template(builder, section, profile)

    return add_statement


def _add_bare_value(builder: TurnBuilder, profile: SlotProfile) -> None:
    value = builder.sample_value(profile)
    builder.add_sentence(builder.add_context(profile, value, builder.set_value(profile, value)))


def _answer_question(builder: TurnBuilder) -> None:
    _request_slot(builder, profile := builder.sample_slot())
    if builder.rng.random() < 0.45:
        _add_bare_value(builder, profile)
    else:
        add_template(builder, "answer", profile)


def _list_bare_values(builder: TurnBuilder) -> None:
    _set_any_context(builder)
    for _ in range(builder.rng.choice((1, 1, 2, 2, 3))):
        _add_bare_value(builder, builder.sample_slot())


def _inform_by_kind(builder: TurnBuilder) -> None:
    _set_any_context(builder, profile := builder.sample_slot())
    parts = builder.expand_template(profile, f"sentences.{profile.wording_kind}")
    fillers = {"value": builder.set_value(profile, builder.sample_value(profile))}
    builder.add_sentence(builder.fill_template(parts, fillers))


def _inform_pair(builder: TurnBuilder) -> None:
    by_kind = {profile.wording_kind: profile for profile in builder.profiles if not profile.booleans}
    pairs = [pair for pair in builder.library.list_suffixes("pair.") if by_kind.keys() >= set(pair.split("."))]
    pair = builder.sample_choice(pairs)
    first, second = (builder.use_slot(by_kind[kind]) for kind in pair.split("."))
    if builder.rng.random() < 0.3:
        acts = [Act("request", profile.name) for profile in (first, second)]
        nouns = builder.rng.choice((", ", " / ", " & ")).join(map(builder.sample_noun, (first, second)))
        builder.set_system_turn("system_request", acts, {"slot": nouns})
    else:
        _set_any_context(builder, first)
    fillers = {
        name: builder.set_value(profile, builder.sample_value(profile))
        for name, profile in (("value", first), ("value2", second))
    }
    builder.add_sentence(builder.fill_template(builder.expand_template(first, f"pair.{pair}"), fillers))


def _inform_two_values(section: str, builder: TurnBuilder, *, is_multiple: bool) -> None:
    _set_any_context(builder, profile := builder.sample_slot(is_multiple=is_multiple))
    first, second = (builder.sample_value(profile, must_be_allowed=True) for _ in range(2))
    segments = builder.set_value(profile, first, second)
    other_segments = builder.set_value(profile, second) if is_multiple else [Segment(second.text, profile.name)]
    fillers = {"value": builder.add_context(profile, first, segments), "old": other_segments}
    builder.add_sentence(builder.fill_template(builder.expand_template(profile, section), fillers, slot=profile))


def _clear_slot(builder: TurnBuilder) -> None:
    profile = builder.sample_slot(is_set=builder.rng.random() < 0.9, is_boolean=None)
    _set_any_context(builder)
    builder.clear_slot(profile.name)
    add_template(builder, "clear", profile)


def _clear_some_slots(builder: TurnBuilder) -> None:
    first, second = (builder.sample_slot(is_set=True, is_boolean=None) for _ in range(2))
    others = [profile for profile in builder.profiles if profile is not first]
    cleared_by_section = {"clear_several": [first, second], "keep_and_clear": [first], "clear_others": others}
    section = builder.rng.choice(list(cleared_by_section))
    _set_any_context(builder)
    for profile in cleared_by_section[section]:
        builder.clear_slot(profile.name)
    builder.add_sentence(builder.fill_template(builder.expand_template(first, section), {}, slot=first, slot2=second))


def _restart_dialogue(builder: TurnBuilder) -> None:
    _set_any_context(builder)
    for profile in builder.profiles:
        builder.clear_slot(profile.name)
    add_plain_sentence(builder, "restart")


def _accept_any_value(builder: TurnBuilder, *, is_answer: bool) -> None:
    profile = builder.sample_slot(is_boolean=None)
    (_request_slot if is_answer else _set_any_context)(builder, profile)
    builder.set_value(profile, _DONTCARE)
    section = f"dontcare.{profile.wording_kind}"
    if section not in builder.library.sections or builder.rng.random() < 0.75:
        section = "dontcare_answer" if is_answer and builder.rng.random() < 0.85 else "dontcare"
    add_template(builder, section, profile)


def _confirm_dontcare(builder: TurnBuilder) -> None:
    profile, section = builder.sample_slot(is_set=False, is_multiple=False), builder.rng.choice(("accept", "refuse"))
    builder.set_system_turn("system_confirm_dontcare", [Act("confirm", profile.name, DONTCARE)], {}, slot=profile)
    if section == "accept":
        builder.set_value(profile, _DONTCARE)
    if len(parts := builder.expand_template(profile, section)) > 1 or profile.name in builder.before:
        raise InfeasibleTurnError
    builder.add_sentence([Segment(parts[0])])


def _add_non_answer(builder: TurnBuilder) -> None:
    _request_slot(builder, profile := builder.sample_slot())
    add_template(builder, builder.rng.choice(("non_answer",) * 5 + ("chitchat", "noise")), profile)


def _accept_proposal(builder: TurnBuilder) -> None:
    profile, value = _propose_value(builder)
    is_current = profile.slot.multiple and value.label in builder.before.get(profile.name, ())
    fillers = {"value": [Segment(value.text, "")] if is_current else builder.set_value(profile, value)}
    builder.add_sentence(builder.fill_template(builder.expand_template(profile, "accept"), fillers))


def _refuse_proposal(section: str, builder: TurnBuilder) -> None:
    profile, value = _propose_value(builder)
    builder.reject_value(profile, value)
    add_template(builder, section, profile, value)


def _defer_proposal(builder: TurnBuilder) -> None:
    _propose_value(builder)
    add_plain_sentence(builder, builder.rng.choice(("defer", "defer", "defer", "noise")))


def _choose_option(builder: TurnBuilder) -> None:
    rng, profile = builder.rng, builder.sample_slot(is_multiple=False)
    section = rng.choice(
        [*_CHOSEN_INDICES, "choose_first", "choose_second", "choose_last", "choose_none", "defer", "answer"]
    )
    option_count = rng.choice(list(_CHOSEN_INDICES.get(section, (2, 3))))
    options = [builder.sample_value(profile, must_be_allowed=True) for _ in range(option_count)]
    _list_options(builder, profile, options)
    if section in ("choose_none", "defer"):
        add_plain_sentence(builder, section)
        return
    chosen = options[_CHOSEN_INDICES[section][option_count]] if section in _CHOSEN_INDICES else rng.choice(options)
    fillers = {"value": builder.set_value(profile, chosen)}
    builder.add_sentence(builder.fill_template(builder.expand_template(profile, section), fillers, slot=profile))


def _choose_other_option(builder: TurnBuilder) -> None:
    profile = builder.sample_slot(is_set=True, is_multiple=False)
    current, other = builder.sample_old_value(profile, 1.0), builder.sample_value(profile, must_be_allowed=True)
    _list_options(builder, profile, builder.rng.sample([current, other], 2))
    builder.set_value(profile, other)
    builder.refers_to_state = True
    add_plain_sentence(builder, "choose_other")


def _list_options(builder: TurnBuilder, profile: SlotProfile, options: list[SampledValue]) -> None:
    *first_texts, last_text = (_get_system_spelling(profile, option) for option in options)
    text = f"{', '.join(first_texts)} {builder.library.sample_text('or', builder.rng)} {last_text}"
    act = builder.rng.choice(("select", "select", "offer"))
    acts = [Act(act, profile.name, option.label) for option in options]
    builder.set_system_turn("system_select", acts, {"options": text}, slot=profile)


def _set_boolean(builder: TurnBuilder) -> None:
    profile, is_true = builder.sample_slot(is_boolean=True), builder.rng.random() < 0.5
    builder.set_value(profile, SampledValue(profile.booleans[not is_true], ""))
    noun = builder.sample_noun(profile)
    if builder.rng.random() < 0.5:
        builder.set_system_turn("system_offer", [Act("request", profile.name)], {"value": noun}, slot=profile)
        section = "accept" if is_true else "refuse"
    else:
        _set_any_context(builder)
        section = "inform" if is_true else "reject"
    if "slot" in (parts := builder.expand_template(profile, section))[1::2]:
        raise InfeasibleTurnError
    builder.add_sentence(builder.fill_template(parts, {"value": [Segment(noun)], "old": [Segment(noun)]}))


def _add_incidental_turn(builder: TurnBuilder) -> None:
    _set_any_context(builder)
    add_incidental_mention(builder)


def _add_unrelated_sentence(section: str, builder: TurnBuilder) -> None:
    _set_any_context(builder)
    add_plain_sentence(builder, section)


def reuse_training_turn(builder: TurnBuilder, system: SystemTurn, parts: tuple[str, ...]) -> None:
    """Repeats a `DelexicalizedTurn` with new values."""
    profiles = [builder.use_slot(profile) for profile in builder.profiles if profile.name in parts[1::2]]
    if len(profiles) < len(parts) // 2 or any(profile.booleans for profile in profiles):
        raise InfeasibleTurnError
    builder.system = system
    fillers = {profile.name: builder.set_value(profile, builder.sample_value(profile)) for profile in profiles}
    builder.add_sentence(builder.fill_template(parts, fillers))


SCENARIO_WEIGHTS: Mapping[Scenario, float] = {
    _define_statement("inform"): 8,
    _define_statement("inform_several"): 6,
    _define_statement("change", is_set=True, is_multiple=False): 3,
    _define_statement("replace"): 7,
    _define_statement("self_correct", is_multiple=False): 4,
    _define_statement("reject"): 11,
    _define_statement("inform_and_reject"): 5,
    _define_statement("keep"): 2,
    _define_statement("add_item", is_multiple=True): 8,
    _define_statement("remove_item", is_multiple=True, is_set=True): 10,
    functools.partial(_inform_two_values, "inform_items", is_multiple=True): 6,
    functools.partial(_inform_two_values, "inform_either", is_multiple=False): 1.5,
    _answer_question: 10,
    _list_bare_values: 4,
    _inform_by_kind: 6,
    _inform_pair: 5,
    _set_boolean: 5,
    _clear_slot: 4,
    _restart_dialogue: 3.5,
    functools.partial(_accept_any_value, is_answer=False): 4,
    functools.partial(_accept_any_value, is_answer=True): 3,
    _add_non_answer: 7,
    _accept_proposal: 5,
    functools.partial(_refuse_proposal, "refuse"): 5,
    functools.partial(_refuse_proposal, "refuse_and_inform"): 2,
    _defer_proposal: 2,
    _confirm_dontcare: 0.7,
    _clear_some_slots: 2.5,
    functools.partial(_add_unrelated_sentence, "keep_all"): 0.7,
    _define_statement("reject_several"): 1.2,
    _choose_option: 12,
    _choose_other_option: 0.7,
    _add_incidental_turn: 8,
    functools.partial(_add_unrelated_sentence, "chitchat"): 6,
    functools.partial(_add_unrelated_sentence, "noise"): 1.5,
}
"""The relative frequency of each scenario, where the schema and the state permit it."""
