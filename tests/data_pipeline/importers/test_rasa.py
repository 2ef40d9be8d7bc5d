import pytest
from etils import epath

from data_pipeline.importers import rasa_files
from data_pipeline.importers.rasa import import_dialogues
from gsat_jax.dialogue import Act
from gsat_jax.errors import InputError
from gsat_jax.schema import Schema, Slot

DOMAIN = """version: "3.1"
slots:
  origin:
    type: text
    mappings: [{type: from_entity, entity: city, role: from}, {type: from_entity, entity: city}]
  destination:
    type: text
    mappings: [{type: from_entity, entity: city, role: to}, {type: from_entity, entity: city}]
  cabin:
    type: categorical
    values: [economy, no, 007, __other__]
    mappings: [{type: from_entity, entity: cabin, not_intent: complain}]
  bags: {type: float, max_value: 5, mappings: [{type: from_entity, entity: number}]}
  meals: {type: list, mappings: [{type: from_entity, entity: meal}]}
  insured:
    type: bool
    mappings:
    - {type: from_intent, intent: affirm, value: true, conditions: [{active_loop: trip, requested_slot: insured}]}
  results: {type: any, mappings: [{type: custom}]}
forms:
  trip: {required_slots: [origin, destination, insured]}
responses:
  utter_ask_insured: [{text: Add insurance?}]
"""
NLU = r"""version: "3.1"
nlu:
- intent: book
  examples: |
    - [Oslo]{"entity": "city", "role": "from"} to [NYC]{"entity": "city", "role": "to", "value": "New York"}
    - [coach](cabin) with [two](number) bags for [Ann](name)
    - [fish](meal) and [veggie](meal:vegetarian) [sic]
    - [Rome](city)
    - [first](cabin) class
    - [3][{"entity": "number"}, {"entity": "size"}] bags
- intent: affirm
  examples:
  - text: |
      yes
    metadata: {sentiment: neutral}
- intent: complain
  examples: |
    - [economy](cabin) was bad
- synonym: economy
  examples: |
    - coach
- lookup: city
  examples: |
    - Lima
- regex: number
  examples: |
    - \d+
stories: [{story: one}]
"""


@pytest.fixture
def import_project(tmp_path):
    def run_import(files=(), entry="", schema=None, now=None):
        for name, text in ({"domain.yml": DOMAIN, "data/nlu.yml": NLU} | dict(files)).items():
            (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
            (tmp_path / name).write_text(text)
        result = import_dialogues(epath.Path(tmp_path / entry), schema and Schema.load(schema), now)
        return list(result.dialogues), "\n".join(result.skipped.format_lines("skipped")), result.schema

    return run_import


def get_state(dialogue):
    return {slot: values[0] for slot, values in dialogue.labels[0].state.items()} | dialogue.labels[0].lists


def test_the_domain_synonyms_and_lookups_give_the_schema(import_project):
    *_, schema = import_project({"config.yml": "language: en\npipeline:", "endpoints.yml": "nlu: {url: x}"})
    city = Slot(("Lima", "New York"), open=True, synonyms={"New York": ("NYC",)})
    assert schema.language == "en"
    assert schema.slots == {
        "origin": city,
        "destination": city,
        "cabin": Slot(("economy", "no", "007"), synonyms={"economy": ("coach",)}),
        "bags": Slot(type="number", maximum="5"),
        "meals": Slot(("vegetarian",), open=True, synonyms={"vegetarian": ("veggie",)}, multiple=True),
        "insured": Slot(type="boolean"),
    }


def test_examples_are_labelled_by_the_slot_mappings(import_project):
    dialogues, skipped, _ = import_project()
    assert [(dialogue.turns[0].user, get_state(dialogue)) for dialogue in dialogues] == [
        ("Oslo to NYC", {"origin": "Oslo", "destination": "New York"}),
        ("coach with two bags for Ann", {"cabin": "economy", "bags": "2"}),
        ("fish and veggie [sic]", {"meals": ("fish", "vegetarian")}),
        ("Rome", {"origin": "Rome"}),
        ("Rome", {"destination": "Rome"}),
        ("3 bags", {"bags": "3"}),
        ("yes", {"insured": "true"}),
        ("economy was bad", {}),
    ]
    assert [(span.start, span.end) for span in dialogues[0].labels[0].spans] == [(0, 4), (8, 11)]
    assert dialogues[4].turns[0].system_acts == (Act("request", "destination"),)
    assert dialogues[6].turns[0].system == "Add insurance?"
    expected = ('slot "results"', 'entity "name"', 'example 5: the slot "cabin"', 'regex "number"', "stories")
    assert [part for part in expected if part not in skipped] == []


@pytest.mark.parametrize("entry", ["domain.yml", "data", "data/nlu.yml"])
def test_any_path_in_the_project_finds_the_domain(import_project, entry):
    assert import_project(entry=entry)[0] == import_project()[0]


def test_without_domain_slots_each_entity_and_role_is_a_slot(import_project):
    dialogues, *_ = import_project({"domain.yml": ""})
    assert get_state(dialogues[0]) == {"city_from": "Oslo", "city_to": "New York"}


@pytest.mark.parametrize("form", ["{required_slots: {%s}}", "{%s}"])
def test_rasa_2_fills_slots_by_name_and_by_the_mappings_of_forms(import_project, form):
    domain = "slots: {cabin: {type: text}, meal: {type: text, auto_fill: false}, insured: {type: bool}}\n"
    domain += "forms:\n  trip: " + form % "insured: [{type: from_intent, intent: affirm, value: true}]"
    dialogues, *_ = import_project({"domain.yml": "", "domain/trip.yaml": domain})
    assert [get_state(dialogue) for dialogue in dialogues[1:3]] == [{"cabin": "economy"}, {}]
    assert get_state(dialogues[6]) == {"insured": "true"} and dialogues[6].turns[0].system_acts


@pytest.mark.parametrize("now, expected", [(None, {}), ("2027-03-15T10:20:00", {"day": "2027-03-16"})])
def test_a_given_schema_is_kept_and_a_relative_date_needs_now(import_project, now, expected):
    fields = {"slots": {"day": {"type": "date"}, "To": {}}}
    nlu = 'nlu: [{intent: a, examples: \'- [tomorrow](day) to [Rome]{"entity": "city", "role": "to"}\'}]'
    (dialogue,), _, schema = import_project({"data/nlu.yml": nlu}, schema=fields, now=now)
    assert schema == Schema.load(fields)
    assert (get_state(dialogue), dialogue.labels[0].scored) == (expected | {"To": "Rome"}, bool(now))


@pytest.mark.parametrize(
    "nlu, message",
    [
        (NLU + "nlu: []", 'duplicate key "nlu"'),
        (NLU.replace("  examples", "\texamples"), "line 4 is not valid YAML"),
        (NLU.replace("[Rome](city)", "[Rome](city"), "example 4.*incomplete annotation"),
        (NLU.replace('"role": "to"', '"rol": "to"'), 'example 1.*Did you mean "role"'),
        (NLU.replace("- intent: book", "- intnet: book"), 'item 1 of "nlu"'),
        (NLU.replace("- intent: book\n  examples", "- intent: book\n  example"), 'item 1 of "nlu"'),
        ("nlu: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=range(7),
)
def test_an_invalid_file_gives_the_cause(import_project, nlu, message):
    with pytest.raises(InputError, match=rf"nlu\.yml.*{message}"):
        import_project({"data/nlu.yml": nlu})


def test_a_file_over_the_limit_is_rejected(import_project, monkeypatch):
    monkeypatch.setattr(rasa_files, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="limit"):
        import_project()


def test_an_example_that_may_have_an_unannotated_entity_is_unscored(import_project):
    domain = DOMAIN.replace("[{type: custom}]", "[{type: from_entity, entity: PERSON}]")
    config = "pipeline: [{name: DucklingEntityExtractor, dimensions: [number]}]"
    nlu = "nlu: [{intent: a, examples: ['three bags', '[two](number) bags', 'I am Ann', 'to [Rome](meal) I go']}]"
    dialogues, skipped, _ = import_project({"domain.yml": domain, "config.yml": config, "data/nlu.yml": nlu})
    assert [dialogue.labels[0].scored for dialogue in dialogues] == [False, True, False, True]
    assert '"bags", whose entity is not annotated' in skipped


def test_the_default_range_and_slots_without_mappings_are_left_out(import_project):
    domain = DOMAIN.replace("max_value: 5", "min_value: 0.0, max_value: 1.0").replace("[{type: custom}]", "[]")
    *_, schema = import_project({"domain.yml": domain})
    assert schema.slots["bags"] == Slot(type="number") and "results" not in schema.slots


def test_a_domains_directory_is_found_and_test_data_is_not_read(import_project):
    expected, *_ = import_project()
    assert import_project({"domain.yml": "", "domains/trip.yml": DOMAIN, "tests/nlu.yml": NLU})[0] == expected


def test_examples_in_an_older_format_are_refused(import_project):
    with pytest.raises(InputError, match=r"more\.md has NLU examples.*rasa data convert"):
        import_project({"data/more.md": "## intent:book\n- [Rome](city)"})


def test_a_project_without_examples_gives_only_a_schema(launch, tmp_path):
    (tmp_path / "domain.yml").write_text(DOMAIN)
    launch("convert", "--input_format=rasa", f"--input={tmp_path}", f"--output={tmp_path}/output")
    assert [path.name for path in (tmp_path / "output").iterdir()] == ["schema.json"]
    assert Schema.load(tmp_path / "output/schema.json").slots["insured"] == Slot(type="boolean")
