"""MultiDoGO (Peskov et al. 2019): the user turns of four domains, with a slot tag on each token and no system turns."""

import csv
import io
import itertools
import operator
from collections.abc import Iterable, Iterator

from etils import epath

from data_pipeline.corpora.reader import Download, Files, build_tagged_text, group_span_values
from data_pipeline.corpus import SPLITS
from gsat_jax.dialogue import Dialogue, Labels, Turn
from gsat_jax.errors import InputError, prefix_errors, truncate_name
from gsat_jax.io.records import read_text
from gsat_jax.schema import Schema, Slot

HOMEPAGE = "https://github.com/awslabs/multi-domain-goal-oriented-dialogues-dataset"
LAYOUT = (
    "airline/, fastfood/, media/ and software/ of data/paper_splits/splits_annotated_at_turn_level/, each holding "
    "train.tsv, dev.tsv and test.tsv"
)

_DOMAINS = ("airline", "fastfood", "media", "software")
_COLUMNS = ("conversationId", "utterance", "slot-labels")
_DESCRIPTIONS = {
    "airline.name": "name of the passenger",
    "airline.email_address": "email address of the passenger",
    "airline.phone_number": "phone number of the passenger",
    "airline.booking_confirmation_number": "confirmation code of the booking",
    "airline.departure_city": "city that the flight leaves from",
    "airline.arrival_city": "city that the flight goes to",
    "airline.start_date": "date of the outbound flight",
    "airline.number_of_passengers": "how many people are flying",
    "airline.seat_type": "kind of seat, such as window or aisle",
    "airline.new_seat_number": "number of the seat to change to",
    "airline.price": "price of the ticket",
    "fastfood.food_item": "dishes in the order",
    "fastfood.drink_item": "drinks in the order",
    "fastfood.quantity": "how many of an item to order",
    "fastfood.size": "size of the item",
    "fastfood.name": "name of the customer",
    "fastfood.address": "address to deliver the order to",
    "fastfood.phone_number": "phone number of the customer",
    "fastfood.payment_type": "method of payment",
    "media.service_type": "kind of service, such as cable or internet",
    "media.data_plan": "amount of data in the plan",
    "media.city": "city where the service is provided",
    "media.zip_code": "postal code where the service is provided",
    "media.username": "name of the account holder",
    "media.account_id": "number of the customer's account",
    "media.ssn": "last digits of the social security number",
    "software.name": "name of the user",
    "software.company_name": "name of the user's company",
    "software.account_number": "number of the user's account",
    "software.password": "password or PIN of the account",
    "software.software_name": "application that has the problem",
    "software.item_name": "product to order",
    "software.item_code": "model code of the product",
    "software.quantity": "number of units to order",
    "software.expense_type": "category of the expense to report",
    "software.cost": "amount of money spent",
}
_IGNORED_TAGS = {
    "airline": ("arrival_time", "departure_time", "end_date", "flight_number", "old_seat_number"),
    "fastfood": ("excluded_ingredient", "ingredient"),
    "media": ("address", "channel_package", "date", "email_address", "price", "promotion"),
    "software": ("address", "approver_name", "date", "frequency"),
}
"""These tags are rare or often wrong, and are read as "O"."""
_RENAMED_TAGS = {
    "fastfood.phonenumber": "fastfood.phone_number",
    "media.datacategoryvalues": "media.data_plan",
    "media.current_city": "media.city",
    "media.new_city": "media.city",
    "media.current_zipcode": "media.zip_code",
    "media.new_zipcode": "media.zip_code",
    "software.order_number": "software.item_code",
}
"""Tags with the same target are used interchangeably in the corpus."""
_MULTIPLE_SLOTS = ("fastfood.food_item", "fastfood.drink_item")


def list_files(config: str, raw_dir: epath.Path) -> list[str]:
    """Returns the file of each domain and split."""
    return [f"{domain}/{split}.tsv" for domain in _DOMAINS for split in SPLITS]


def get_downloads(config: str) -> dict[str, Download]:
    """Returns no downloads, because no checksums are pinned."""
    return {}


def read_schema(config: str, files: Files) -> Schema:
    """Returns open, untyped slots: values are misspelled, and the publisher removed their punctuation."""
    return Schema(
        {name: Slot(description=text, multiple=name in _MULTIPLE_SLOTS) for name, text in _DESCRIPTIONS.items()},
        note="MultiDoGO has no states: these are accumulated from its token tags.",
    )


def read_split(config: str, files: Files, split: str) -> Iterator[Dialogue]:
    """Yields the conversations of `split`, one domain after another. Empty utterances are omitted."""
    for domain in _DOMAINS:
        path = files[f"{domain}/{split}.tsv"]
        with prefix_errors(path):
            conversations = _read_conversations(path)
        for conversation_id, tagged_turns in conversations.items():
            with prefix_errors(f'{path}, conversation "{conversation_id}"'):
                yield _build_dialogue(conversation_id, domain, tagged_turns)


def _read_conversations(path: epath.Path) -> dict[str, list[list[tuple[str, str]]]]:
    """Returns the turns of each conversation id, as pairs of word and tag."""
    rows = csv.DictReader(io.StringIO(read_text(path), newline=None), delimiter="\t", restval="")
    conversations: dict[str, list[list[tuple[str, str]]]] = {}
    try:
        rows.fieldnames = [name.strip().lower() for name in rows.fieldnames or ()]
        if missing := [column for column in _COLUMNS if column.lower() not in rows.fieldnames]:
            raise InputError(f'line 1 must be the tab-separated header, but it has no column "{missing[0]}".')
        for row in rows:
            conversation_id, utterance, tag_text = (row[column.lower()].strip(" ") for column in _COLUMNS)
            tokens, tags = utterance.split(" "), tag_text.split()  # a line break or a tab is a token, and has a tag
            if not utterance.strip():
                continue
            if len(tokens) != len(tags):
                raise InputError(f"line {rows.line_num} has {len(tokens)} tokens and {len(tags)} slot-labels.")
            tagged_words = [(word, tag) for token, tag in zip(tokens, tags, strict=True) for word in token.split()]
            conversations.setdefault(conversation_id.strip(), []).append(tagged_words)
    except csv.Error as error:
        raise InputError(f"line {rows.line_num}: {error}.") from None
    if not conversations:
        raise InputError("it has a header but no utterances.")
    return conversations


def _build_dialogue(dialogue_id: str, domain: str, tagged_turns: Iterable[list[tuple[str, str]]]) -> Dialogue:
    """Accumulates the state: a turn's values replace those of a single-valued slot and extend a `multiple` slot."""
    turns, labels = [], []
    state: dict[str, tuple[str, ...]] = {}
    lists: dict[str, tuple[str, ...]] = {}
    for tagged_words in tagged_turns:
        text, spans = build_tagged_text(_group_words(domain, tagged_words))
        for slot, values in group_span_values(text, spans).items():
            if slot in _MULTIPLE_SLOTS:
                lists = lists | {slot: tuple(dict.fromkeys((*lists.get(slot, ()), *values)))}
            else:
                state = state | {slot: values}
        turns.append(Turn(text.rstrip(), domains=(domain,)))
        labels.append(Labels(state, spans=spans, lists=lists))
    return Dialogue(dialogue_id, tuple(turns), tuple(labels))


def _group_words(domain: str, tagged_words: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str | None]]:
    """Yields each run of words with one tag, and its slot. Tags have no B/I prefix, so adjacent values are joined."""
    for tag, pairs in itertools.groupby(tagged_words, operator.itemgetter(1)):
        slot = _RENAMED_TAGS.get(f"{domain}.{tag}", f"{domain}.{tag}")
        if slot not in _DESCRIPTIONS and tag not in ("O", *_IGNORED_TAGS[domain]):
            raise InputError(f'slot-labels has "{truncate_name(tag)}", which is not a tag of the domain {domain}.')
        yield "".join(f"{word} " for word, _ in pairs), slot if slot in _DESCRIPTIONS else None
