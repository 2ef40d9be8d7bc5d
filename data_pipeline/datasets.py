"""The datasets that `--dataset` names."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator

from etils import epath
from msgspec.structs import replace

from data_pipeline import quickstart, sources
from data_pipeline.corpora import restaurant8k
from data_pipeline.corpus import Corpus
from data_pipeline.folder import read_folder
from gsat_jax.dialogue import Dialogue
from gsat_jax.errors import InputError, format_suggestion

_DATASETS_WITH_GOLD_ACTS = ("dstc2", "m2m/sim_m", "m2m/sim_r", "m2m/all", "sgd", "multiwoz21", "unified")
_FEW_SHOT_DATASETS = tuple(f"restaurant8k/{config}" for config in restaurant8k.CONFIGS)
_DATASETS_WITHOUT_GOLD_ACTS = ("quickstart", "woz/en", "woz/it", "woz/de", "multiwoz", "multidogo", "snips")
MIXTURES = {"base": 1, "base/slice": 10}
"""The base model's datasets, each with the interval at which it samples the training dialogues."""
DATASETS = (*_DATASETS_WITHOUT_GOLD_ACTS, *_DATASETS_WITH_GOLD_ACTS, *_FEW_SHOT_DATASETS, *MIXTURES)


def load_dataset(name: str, raw_dir: epath.PathLike | None = None, oracle_lu: bool = False) -> Corpus:
    """Returns the dataset `name`, and builds it first if it is not in the cache.

    Args:
        name: One of `DATASETS`.
        raw_dir: The directory with the publisher's files. If it is None, they are downloaded where that is possible.
        oracle_lu: Whether each turn's `user_acts` are the gold ones, as if language understanding were perfect.
    """
    if name not in DATASETS:
        raise InputError(f'there is no dataset called "{name}". {format_suggestion(name, DATASETS)}')
    if oracle_lu and name not in _DATASETS_WITH_GOLD_ACTS:
        raise InputError(f"{name} has no gold user acts. --oracle_lu is for {', '.join(_DATASETS_WITH_GOLD_ACTS)}.")
    if name == "quickstart":
        return quickstart.build_corpus()
    if name in MIXTURES:
        return _load_mixture(name, raw_dir)
    source = sources.find_source(name, raw_dir)
    if not source.data_directory.exists():
        from data_pipeline import builders  # imports TFDS, which is slow and which a cached dataset does not need

        builders.build_dataset(source)
    is_public = name not in ("unified", *_FEW_SHOT_DATASETS)
    language = name.removeprefix("woz/") if name.startswith("woz/") else None if name == "unified" else "en"
    corpus = dataclasses.replace(read_folder(source.data_directory), name=name, is_public=is_public, language=language)
    if not oracle_lu:
        return corpus
    readers = {split: functools.partial(_read_with_gold_acts, name, reader) for split, reader in corpus.readers.items()}
    return dataclasses.replace(corpus, name=f"{name}, oracle LU", readers=readers)


def _load_mixture(name: str, raw_dir: epath.PathLike | None) -> Corpus:
    from data_pipeline import mixture  # imports the template generator, which no other dataset needs

    if not raw_dir:
        raise InputError(f"{name} needs --raw_dir, a directory with the subdirectories {', '.join(mixture.CORPORA)}.")
    corpora = {each: load_dataset(each, epath.Path(raw_dir) / each) for each in mixture.CORPORA}
    return mixture.build_mixture(name, corpora, epath.Path(raw_dir), MIXTURES[name])


def _read_with_gold_acts(name: str, reader: Callable[[], Iterable[Dialogue]]) -> Iterator[Dialogue]:
    """Raises `InputError` if the copy lacks user acts, which a tracker would read as turns that have no act."""
    unlabelled_count = dialogue_count = 0
    for dialogue in reader():
        dialogue_count += 1
        unlabelled_count += not any(labels.gold_acts for labels in dialogue.labels)
        pairs = zip(dialogue.turns, dialogue.labels, strict=True)
        turns = tuple(replace(turn, user_acts=labels.gold_acts) for turn, labels in pairs)
        yield replace(dialogue, turns=turns)
    if unlabelled_count and (name == "sgd" or unlabelled_count == dialogue_count):  # in SGD, every turn has an act
        raise InputError(
            f"--oracle_lu needs gold user acts, but {unlabelled_count:,} of a split's {dialogue_count:,} dialogues "
            f"have none in this copy of {name}. Pass a --raw_dir whose files have user acts, or omit --oracle_lu."
        )
