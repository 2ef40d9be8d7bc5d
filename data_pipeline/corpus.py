"""`Corpus`: a schema and its splits, which are read on demand."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from gsat_jax.dialogue import Dialogue
from gsat_jax.errors import InputError, format_suggestion
from gsat_jax.io.compressed import CompressedSequence
from gsat_jax.schema import Schema

SPLITS = ("train", "dev", "test")
DEV_FRACTION = 0.1
"""The fraction of the training dialogues that is held out if there is no dev split."""
MAX_UNCOMPRESSED_TURNS = 15_000
"""A split of up to this many turns is not compressed: decoding it in each epoch would cost more than it saves."""


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Labelled dialogues in up to three splits.

    Attributes:
        name: The name in reports: "woz/en", "m2m/sim_m, oracle LU", or the path of a data directory.
        schema: The slots and requestables that the labels refer to.
        readers: For each split that the source has, a function that streams it.
        train_domains: Streams the names in the training turns' `domains`, much faster than parsing the turns.
        is_public: Whether training lists the labels in the model's schema. That needs published dialogues, and is off
            for a few-shot corpus, which measures what a user's own data gives.
        language: The BCP 47 tag of a built-in corpus. It is not in `schema`, which identifies the data of stored runs.
    """

    name: str
    schema: Schema
    readers: Mapping[str, Callable[[], Iterable[Dialogue]]] = dataclasses.field(repr=False)
    train_domains: Callable[[], Iterable[str]] = dataclasses.field(default=tuple, repr=False)
    is_public: bool = False
    language: str | None = None
    _loaded_splits: dict[str, Sequence[Dialogue]] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def split(self, name: str) -> Sequence[Dialogue]:
        """Returns the split "train", "dev" or "test". Without a dev split, `DEV_FRACTION` of train is moved to dev."""
        if name not in SPLITS:
            raise InputError(f'there is no split called "{name}". {format_suggestion(name, SPLITS)}')
        if name not in self._loaded_splits:
            self._loaded_splits.update(
                {name: _load_dialogues(self._read_split(name))}
                if self._is_read_directly(name)
                else self._split_train_and_dev()
            )
        return self._loaded_splits[name]

    def stream_split(self, name: str) -> Iterable[Dialogue]:
        """Returns the split `name` for a single pass. It is not cached, unless dev is held out from train."""
        return self._read_split(name) if self._is_read_directly(name) else self.split(name)

    def _is_read_directly(self, name: str) -> bool:
        return name == "test" or (name in SPLITS and "dev" in self.readers)

    def _read_split(self, name: str) -> Iterable[Dialogue]:
        if name not in self.readers:
            remedy = " Use --split=dev to score the dev split." if name == "test" else ""
            raise InputError(f"{self.name} has no {name} split. In a data directory, that is {name}.jsonl.{remedy}")
        return self.readers[name]()

    def _split_train_and_dev(self) -> dict[str, Sequence[Dialogue]]:
        """Selects dev by a hash of the id, so that it is spread over the file and is stable when the file changes."""
        dialogues = _load_dialogues(self._read_split("train"))
        if len(dialogues) < 2:
            raise InputError(
                f"{self.name} has one training dialogue, too few to hold out a dev split. Add more, or add dev.jsonl."
            )
        hashes = [hashlib.sha256(dialogue.id.encode()).digest() for dialogue in dialogues]
        dev_indices = set(
            sorted(range(len(hashes)), key=hashes.__getitem__)[: max(round(DEV_FRACTION * len(hashes)), 1)]
        )
        return {
            name: _load_dialogues(
                dialogues[index] for index in range(len(dialogues)) if (index in dev_indices) == (name == "dev")
            )
            for name in ("train", "dev")
        }


def compute_fingerprint(*parts: Iterable[object]) -> str:
    """Returns a 16-digit hash of the records in `parts`, encoding one record at a time."""
    digest = hashlib.sha256()
    for part in parts:
        for record in part:
            digest.update(msgspec.json.encode(record, order="deterministic"))
        digest.update(b"\n")
    return digest.hexdigest()[:16]


def _load_dialogues(dialogues: Iterable[Dialogue]) -> Sequence[Dialogue]:
    """Returns `dialogues` as a tuple, or compressed if they have more than `MAX_UNCOMPRESSED_TURNS` turns."""
    iterator, prefix, turn_count = iter(dialogues), [], 0
    for dialogue in iterator:
        prefix.append(dialogue)
        if (turn_count := turn_count + len(dialogue.turns)) > MAX_UNCOMPRESSED_TURNS:
            return CompressedSequence(itertools.chain(prefix, iterator), Dialogue)
    return tuple(prefix)
