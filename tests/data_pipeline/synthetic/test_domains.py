"""The model-written domains: their markup, and the schemas and dialogues that are sampled from them."""

import re
from random import Random

import pytest

from data_pipeline.synthetic import sampling
from data_pipeline.synthetic.sampling import DomainSampler
from data_pipeline.synthetic.scripts import read_domain, read_domains
from gsat_jax import Act, InputError, Schema
from gsat_jax.canonicalization import ValueCanonicalizer

SLOTS = """
[slots.day]
names = ["day"]
descriptions = ["day of the visit"]
examples = ["Monday"]
[slots.backup]
names = ["backup"]
descriptions = ["second choice of day"]
examples = ["Monday"]
[slots.size]
names = ["size"]
descriptions = ["van size"]
values = ["small", "large"]
[slots.extras]
names = ["extras"]
descriptions = ["equipment"]
values = ["straps", "boxes"]
multiple = true
"""


def write_domain(directory, dialogues):
    path = directory / "vans.toml"
    path.write_text(f"dialogues = '''\n{dialogues}\n'''\n{SLOTS}")
    return path


def test_each_kind_of_markup_gives_its_labels(tmp_path, monkeypatch):
    for name in ("OMISSION", "SUBSTITUTION", "TRANSCRIPT", "LISTED_VALUES"):
        monkeypatch.setattr(sampling, f"_{name}_PROBABILITY", 0)
    script = """
        U: [a big one](size=large) with [straps](extras) and [boxes](extras), not like last [Friday](~day)
        S: [Monday](day) or [Sunday](day)? {select}
        U: the second {accept day:2}
        S: And otherwise? {request backup}
        U: the same {copy backup day}
        U: no [straps](-extras), not [Sunday](-day), any size {dontcare size}
        U: forget the backup {clear backup}"""
    domain = read_domain(write_domain(tmp_path, script))
    dialogue = DomainSampler(domain, "v", Random(0)).sample_dialogue(domain.scripts[0], "id")
    large, sunday = {"v.size": ("large",)}, ("Sunday",)
    assert [labels.state for labels in dialogue.labels] == [
        large,
        large | {"v.day": sunday},
        large | {"v.day": sunday, "v.backup": sunday},
        {"v.size": ("dontcare",), "v.backup": sunday},
        {"v.size": ("dontcare",)},
    ]
    assert [labels.lists["v.extras"] for labels in dialogue.labels[2:4]] == [("straps", "boxes"), ("boxes",)]
    first_turn = dialogue.turns[0].user
    assert [first_turn[span.start : span.end] for span in dialogue.labels[0].spans] == ["a big one", "straps", "boxes"]
    assert dialogue.turns[1].system_acts == (Act("select", "v.day", "Monday"), Act("select", "v.day", "Sunday"))
    assert (dialogue.turns[2].system, dialogue.turns[3].system) == ("And otherwise?", "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hello", 'expected "S:" or "U:"'),
        ("U: [red](colour)", 'no slot "colour"'),
        ("U: [huge](size)", "small, large"),
        ("U: [soon](day=Monday)", "lists no values"),
        ("U: yes {request day}", "unknown directive"),
        ("U: [Monday] (day)", "bracket"),
    ],
)
def test_invalid_markup_is_rejected_with_its_file_and_line(tmp_path, line, message):
    with pytest.raises(InputError, match=f"vans.toml.*{re.escape(line)}.*{message}"):
        read_domain(write_domain(tmp_path, line))


def test_every_built_in_domain_gives_labels_that_its_sampled_schema_allows():
    domains = read_domains()
    assert len(domains) >= 100
    for index, domain in enumerate(domains):
        sampler = DomainSampler(domain, "x", Random(index))
        canonicalize = ValueCanonicalizer(Schema(sampler.slots))
        dialogue = sampler.sample_dialogue(domain.scripts[0], domain.name)
        assert dialogue.turns, domain.name
        assert all(canonicalize(slot, value) == value for slot, value in dialogue.list_values()), domain.name
