"""SNIPS (Coucke et al. 2018): single commands with slot spans. Each of the seven intents is a domain."""

from collections.abc import Iterator

import msgspec
from etils import epath

from data_pipeline.corpora.reader import Download, Files, build_tagged_text, group_span_values
from gsat_jax.dialogue import Dialogue, Labels, Turn
from gsat_jax.errors import InputError, format_suggestion, prefix_errors
from gsat_jax.io.records import decode_json
from gsat_jax.schema import Schema, Slot

HOMEPAGE = "https://github.com/sonos/nlu-benchmark"
LAYOUT = "the seven intents' directories of 2017-06-custom-intent-engines/"

_FILE_NAMES = {"train": "{0}/train_{0}_full.json", "dev": "{0}/validate_{0}.json"}
_DESCRIPTIONS = {
    "AddToPlaylist": {
        "music_item": "kind of item to add, such as a song or an album",
        "entity_name": "title of the song or album to add",
        "artist": "musician or band to add",
        "playlist": "name of the playlist",
        "playlist_owner": "whose playlist it is",
    },
    "BookRestaurant": {
        "restaurant_name": "name of the restaurant",
        "restaurant_type": "kind of establishment, such as a pub or a bakery",
        "cuisine": "style of cooking",
        "served_dish": "dish that the restaurant must serve",
        "facility": "amenity that the restaurant must have",
        "sort": "how well rated the restaurant must be",
        "party_size_number": "number of diners",
        "party_size_description": "the people who will dine",
        "timeRange": "when the table is needed",
        "city": "city of the restaurant",
        "state": "state or territory of the restaurant",
        "country": "country of the restaurant",
        "poi": "landmark or place that the restaurant is located by",
        "spatial_relation": "how near or far the restaurant is",
    },
    "GetWeather": {
        "timeRange": "date or time of the forecast",
        "city": "city of the forecast",
        "state": "state or territory of the forecast",
        "country": "country of the forecast",
        "geographic_poi": "park or natural landmark of the forecast",
        "current_location": "words that refer to where the user is now",
        "spatial_relation": "how near to the location the forecast is",
        "condition_description": "weather condition asked about, such as rain",
        "condition_temperature": "temperature asked about, such as warm or cold",
    },
    "PlayMusic": {
        "music_item": "kind of item to play, such as a song or an album",
        "track": "title of the song",
        "album": "title of the album",
        "artist": "musician or band to play",
        "playlist": "name of the playlist",
        "genre": "genre of the music",
        "year": "year or decade of the music",
        "sort": "ranking to choose by, such as newest or best",
        "service": "streaming service to play on",
    },
    "RateBook": {
        "object_name": "title of the book to rate",
        "object_type": "kind of work to rate, such as a novel or an essay",
        "object_select": "which work is meant, such as the current or the next",
        "object_part_of_series_type": "kind of series that the work belongs to",
        "rating_value": "rating that the user gives",
        "best_rating": "highest rating on the scale",
        "rating_unit": "unit of the rating",
    },
    "SearchCreativeWork": {
        "object_name": "title of the work to find",
        "object_type": "kind of work to find, such as a book or a game",
    },
    "SearchScreeningEvent": {
        "movie_name": "title of the movie",
        "movie_type": "kind of movies to list",
        "object_type": "kind of listing asked for, such as a schedule",
        "location_name": "name of the cinema or its chain",
        "object_location_type": "kind of venue",
        "spatial_relation": "how near the venue must be",
        "timeRange": "when the screening starts",
    },
}


class _Segment(msgspec.Struct):
    text: str
    entity: str | None = None


class _Example(msgspec.Struct):
    data: list[_Segment]


def list_files(config: str, raw_dir: epath.Path) -> list[str]:
    """Returns each intent's full training file and its validation file."""
    return [name.format(intent) for intent in _DESCRIPTIONS for name in _FILE_NAMES.values()]


def get_downloads(config: str) -> dict[str, Download]:
    """Returns no downloads, because no checksums are pinned."""
    return {}


def read_schema(config: str, files: Files) -> Schema:
    """Returns open, untyped slots, because a value is the text of its span."""
    return Schema(
        {
            f"{intent}.{name}": Slot(description=description)
            for intent, descriptions in _DESCRIPTIONS.items()
            for name, description in descriptions.items()
        }
    )


def read_split(config: str, files: Files, split: str) -> Iterator[Dialogue]:
    """Yields each example as a dialogue of one turn, whose id has its index in the file. There is no test split."""
    for intent in _DESCRIPTIONS if split in _FILE_NAMES else ():
        path = files[_FILE_NAMES[split].format(intent)]
        with prefix_errors(path):
            for index, example in enumerate(_read_examples(path, intent)):
                with prefix_errors(f"example {index}"):
                    yield _build_dialogue(f"{split}-{intent}-{index}", intent, example)


def _read_examples(path: epath.Path, intent: str) -> list[_Example]:
    """Decodes CESU-8 as well as UTF-8: the publisher's PlayMusic file encodes an emoji as two surrogates."""
    try:
        text = path.read_bytes().decode("utf-8-sig", "surrogatepass").encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError as error:
        raise InputError(f"it is not UTF-8: {error}.") from None
    examples_by_intent = decode_json(text, dict[str, list[_Example]])
    if intent not in examples_by_intent:
        raise InputError(f'it has no key "{intent}".')
    return examples_by_intent[intent]


def _build_dialogue(dialogue_id: str, intent: str, example: _Example) -> Dialogue:
    for entity in (segment.entity for segment in example.data):
        if entity and entity not in _DESCRIPTIONS[intent]:
            raise InputError(f'{intent} has no entity "{entity}". {format_suggestion(entity, _DESCRIPTIONS[intent])}')
    text, spans = build_tagged_text(
        (segment.text, segment.entity and f"{intent}.{segment.entity}") for segment in example.data
    )
    return Dialogue(
        dialogue_id, (Turn(text, domains=(intent,)),), (Labels(group_span_values(text, spans), spans=spans),)
    )
