"""Collects errors or warnings, and formats each distinct message once, with its locations."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

_MAX_LISTED_NAMES = 8


class Findings:
    """Keeps the first `max_messages` messages of each category and `max_locations` of each, and counts the rest."""

    def __init__(self, max_messages: int, max_locations: int) -> None:
        self._max_messages, self._max_locations = max_messages, max_locations
        self._locations: dict[str, dict[str, list[str]]] = defaultdict(dict)
        self._counts: Counter[tuple[str, str | None]] = Counter()

    def __len__(self) -> int:
        return self._counts.total()

    def add_finding(self, location: str, message: str, category: str = "") -> None:
        """Records one occurrence of `message` at `location`."""
        locations_by_message = self._locations[category]
        if message not in locations_by_message and len(locations_by_message) == self._max_messages:
            self._counts[category, None] += 1
            return
        self._counts[category, message] += 1
        if len(locations := locations_by_message.setdefault(message, [])) < self._max_locations:
            locations.append(location)

    def format_lines(self, heading: str) -> Iterator[str]:
        """Yields a line with `heading` and the first location for each message, and then its other locations."""
        for category, locations_by_message in self._locations.items():
            for message, (first_location, *other_locations) in locations_by_message.items():
                yield f"{heading}: {first_location}: {message}"
                yield from (f"    also {location}" for location in other_locations)
                if omitted_count := self._counts[category, message] - 1 - len(other_locations):
                    yield f"    and {format_count(omitted_count, 'more time')}"
            if omitted_count := self._counts[category, None]:
                yield f"{heading}: and {omitted_count:,} more{' of the kind above' if category else ''}."


def format_count(count: int, noun: str) -> str:
    """Returns `count` with `noun` in the singular or plural, such as "1 turn" or "1,200 turns"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Iterable[str]) -> str:
    """Returns the first `_MAX_LISTED_NAMES` names in quotes, and the number of the others."""
    names = list(names)
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(f'"{name}"' for name in names[:_MAX_LISTED_NAMES]) + (
        f" and {omitted_count:,} more" if omitted_count > 0 else ""
    )
