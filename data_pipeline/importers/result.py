"""`ImportResult`, which every importer returns, and the code that splits it and writes it as a data directory."""

import dataclasses
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from etils import epath

from data_pipeline.corpus import DEV_FRACTION, SPLITS
from data_pipeline.dialogue_json import MAX_TURNS, encode_dialogue
from data_pipeline.folder import MAX_LINE_BYTES, write_lines
from data_pipeline.validation.findings import Findings
from data_pipeline.validation.split_statistics import hash_user_inputs
from gsat_jax.dialogue import Dialogue
from gsat_jax.errors import InputError, truncate_name
from gsat_jax.schema import Schema

MAX_DIALOGUES = 1_000_000
"""In one import. Splitting keeps a digest of each in memory."""
MIN_DIALOGUES_FOR_TEST = 10
"""Fewer dialogues give no test split."""


def create_findings() -> Findings:
    """Returns an empty collection for `ImportResult.skipped`."""
    return Findings(max_messages=20, max_locations=3)


@dataclasses.dataclass(frozen=True)
class ImportResult:
    """What an importer read.

    Attributes:
        schema: The schema that was given, or the one that was inferred.
        dialogues: The labelled dialogues. They are iterated once, so this may be a generator.
        skipped: The location of each part of the input that was left out or left unscored, and the reason. It is
            complete once `dialogues` is exhausted.
        notes: Sentences on how the input was interpreted.
        is_schema_only: Whether the input has no dialogues by design, so that only `schema.json` is written.
    """

    schema: Schema
    dialogues: Iterable[Dialogue]
    skipped: Findings = dataclasses.field(default_factory=create_findings)
    notes: tuple[str, ...] = ()
    is_schema_only: bool = False


def write_import(result: ImportResult, output_directory: epath.PathLike) -> Counter[str]:
    """Atomically writes `result` as a data directory, and returns the dialogue count of each split."""
    if result.is_schema_only:
        return write_lines(result.schema, {}, output_directory)
    digests: list[bytes] = []
    scored_digests: set[bytes] = set()
    with tempfile.TemporaryFile() as spool_file:  # the split sizes depend on the total count
        for dialogue in result.dialogues:
            if len(digests) == MAX_DIALOGUES:
                raise InputError(f"the input has over {MAX_DIALOGUES:,} dialogues, which is the limit. Divide it.")
            spool_file.write(_encode_within_limits(dialogue) + b"\n")
            digests.append(hash_user_inputs(dialogue))
            if any(labels.scored for labels in dialogue.labels):
                scored_digests.add(digests[-1])
        if not scored_digests:
            reasons = result.skipped.format_lines("skipped")
            raise InputError("\n".join(["the input has no labelled user turn, so nothing was written.", *reasons]))
        held_out = assign_held_out_splits(Counter(digest for digest in digests if digest in scored_digests))

        def read_split(split: str) -> Iterator[bytes]:
            spool_file.seek(0)
            for digest, line in zip(digests, spool_file, strict=True):
                if held_out.get(digest, "train") == split:
                    yield line.removesuffix(b"\n")

        splits = {split: read_split(split) for split in SPLITS if split == "train" or split in held_out.values()}
        return write_lines(result.schema, splits, output_directory)


def assign_held_out_splits(counts: Mapping[bytes, int]) -> dict[bytes, str]:
    """Returns "dev" or "test" for each held-out digest, given the number of dialogues that have each digest.

    Dev and test each get `DEV_FRACTION` of the dialogues, and at least one, from opposite ends of the sorted digests.
    So the order of the input has no effect, duplicates share a split, and more data moves few dialogues.
    """
    total, digests = sum(counts.values()), sorted(counts)
    held_out: dict[bytes, str] = {}
    for split, order in (("dev", digests), ("test", digests[::-1] if total >= MIN_DIALOGUES_FOR_TEST else [])):
        remaining = max(round(DEV_FRACTION * total), 1)
        for digest in order:
            if counts[digest] <= remaining and digest not in held_out and len(held_out) + 1 < len(digests):
                held_out[digest], remaining = split, remaining - counts[digest]
    return held_out


def _encode_within_limits(dialogue: Dialogue) -> bytes:
    line = encode_dialogue(dialogue)
    if len(dialogue.turns) > MAX_TURNS or len(line) >= MAX_LINE_BYTES:
        raise InputError(
            f'the dialogue "{truncate_name(dialogue.id)}" has {len(dialogue.turns):,} turns and {len(line):,} bytes; '
            f"the limits are {MAX_TURNS:,} and {MAX_LINE_BYTES:,}."
        )
    return line
