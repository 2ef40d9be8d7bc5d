"""Imports chat logs in OpenAI's and Anthropic's message formats. Their tool calls are the labels: see docs/tools.md."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import IO, Any, NamedTuple

import msgspec
from etils import epath
from msgspec.structs import replace

from data_pipeline.dialogue_json import MAX_TURNS
from data_pipeline.folder import MAX_LINE_BYTES, split_json_values
from data_pipeline.importers.call_labels import CallLabeller
from data_pipeline.importers.result import ImportResult, create_findings
from data_pipeline.importers.tool_calls import CallSummary, LoggedTurn, ToolCall
from data_pipeline.importers.value_location import PLACEHOLDER_NOW
from data_pipeline.validation.findings import Findings, format_list
from gsat_jax.dialogue import Dialogue, Turn, format_local_time
from gsat_jax.errors import InputError, convert_read_errors, prefix_errors, truncate_name
from gsat_jax.io.records import convert_to_type, decode_text, parse_json
from gsat_jax.json_schema import convert_tools, list_tool_definitions
from gsat_jax.schema import MAX_SLOTS, Schema
from gsat_jax.text.tokenization import format_scalar

MAX_MESSAGES = 10_000_000
"""In one file. A hash of each is kept in memory, to find conversations that a later line continues."""
MAX_CONVERSATION_MESSAGES = 10 * MAX_TURNS
NOTE = "The labels are model-labelled: they come from an LLM's tool calls."

_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "ai": "assistant", "model": "assistant"}
_ROLES |= {"tool": "tool", "function": "tool", "system": "system", "developer": "system"}
_TIMESTAMP_KEYS = ("timestamp", "created_at", "createdAt", "created", "now")
_CONVERSATION_ID_KEYS = ("conversation_id", "session_id", "thread_id")
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal", None)
_MIN_EPOCH_SECONDS, _MIN_EPOCH_MILLISECONDS = 10**9, 10**12  # both are in 2001
_EXAMPLE = '{"messages": [{"role": "user", "content": "…"}, …]}'


class _Message(NamedTuple):
    """`role` is "user", "assistant" or "tool"."""

    role: str
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    now: str | None = None


class _Conversation(NamedTuple):
    """`tools` is unvalidated. `warnings` describe the parts that were ignored."""

    line_number: int
    id: str | None
    messages: list[_Message]
    tools: Any
    now: str | None
    warnings: list[str]


class _LogIndex(NamedTuple):
    """What the first pass over a log collects.

    Attributes:
        tools: The last definition of each tool, by name.
        calls: The names and string arguments of all tool calls.
        prefix_hashes: The hash of each proper prefix of a conversation, from its first tool call on.
    """

    tools: dict[str, dict[str, Any]]
    calls: CallSummary
    prefix_hashes: set[int]


def import_dialogues(path: epath.Path, schema: Schema | None, now: str | None) -> ImportResult:
    """Returns the conversations in the file at `path`. If `schema` is None, it comes from their `tools`."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Give one file of chat logs, which is read twice.")
    skipped, notes = create_findings(), []
    index = _index_log(path, skipped, collects_tools=schema is None)
    if schema is None:
        schema = _infer_schema(path, index, skipped)
        notes.append(f"The schema is from the log's tools: {format_list(schema.tool_names)}.")
    if NOTE not in schema.note:
        schema = replace(schema, note=f"{schema.note} {NOTE}".strip())
    return ImportResult(schema, _iterate_dialogues(path, schema, now, index, skipped), skipped, tuple(notes))


def _index_log(path: epath.Path, skipped: Findings, *, collects_tools: bool) -> _LogIndex:
    """Reads the log once, and adds its unreadable lines to `skipped`."""
    index, message_count, previous_tools = _LogIndex({}, CallSummary(), set()), 0, None
    for conversation in _read_conversations(path, skipped):
        location = f"{path}, line {conversation.line_number}"
        for call in (call for message in conversation.messages for call in message.calls):
            index.calls.add_call(call)
        index.prefix_hashes.update(_hash_prefixes(conversation.messages)[:-1])
        if collects_tools and conversation.tools and conversation.tools != previous_tools:
            previous_tools = conversation.tools
            _collect_tools(conversation.tools, index.tools, _bind_location(skipped, location, "tools"))
        message_count += len(conversation.messages)
        if message_count > MAX_MESSAGES or len(index.tools) > MAX_SLOTS:
            raise InputError(f"{path}: the limits are {MAX_MESSAGES:,} messages and {MAX_SLOTS:,} tools. Divide it.")
    if not message_count:
        summary = f"{path}: it has no conversation. Put one on each line, as in {_EXAMPLE}."
        raise InputError("\n".join([summary, *skipped.format_lines("skipped")]))
    return index


def _collect_tools(source: Any, tools: dict[str, dict[str, Any]], report: Callable[[str], None]) -> None:
    """Adds the definitions in `source` to `tools`."""
    try:
        definitions = list_tool_definitions(parse_json(source) if isinstance(source, str) else source, report)
    except InputError as error:
        report(f'"tools": {error}')
        return
    for name, description, parameters in definitions:
        if name in tools and tools[name]["parameters"] != parameters:
            report(f'the parameters of "{name}" differ from those on an earlier line. The schema has the last.')
        tools[name] = {"name": name, "description": description, "parameters": parameters}


def _infer_schema(path: epath.Path, index: _LogIndex, skipped: Findings) -> Schema:
    """Returns the schema of the log's tools, and adds what it cannot track to `skipped`."""
    try:
        if not index.tools:
            raise InputError('no conversation has function definitions in "tools". Give them with --schema.')
        return Schema.load(convert_tools(list(index.tools.values()), _bind_location(skipped, str(path), "tools")))
    except InputError as error:
        raise InputError("\n".join([f"{path}: {error}", *skipped.format_lines("skipped")])) from None


def _iterate_dialogues(
    path: epath.Path, schema: Schema, default_now: str | None, index: _LogIndex, skipped: Findings
) -> Iterator[Dialogue]:
    labeller, ids = CallLabeller(schema, index.calls), set[str]()
    needs_now = any(slot.type == "date" for slot in schema.slots.values())
    for number, conversation in enumerate(_read_conversations(path, create_findings()), 1):
        location = f"{path}, line {conversation.line_number}"
        try:
            if not (hashes := _hash_prefixes(conversation.messages)):
                raise InputError("the conversation has no tool call, so it has no labels.")
            if hashes[-1] in index.prefix_hashes:
                raise InputError("another line has this conversation with more messages.")
            logged_turns = _build_turns(conversation, default_now)
            result = labeller.label_turns(logged_turns)
        except InputError as error:
            skipped.add_finding(location, str(error))
            continue
        for warning in dict.fromkeys([*conversation.warnings, *result.warnings]):
            skipped.add_finding(location, warning, "warning")
        if not result.labels:
            skipped.add_finding(location, "the conversation has no usable call of the schema's tools.")
            continue
        for turn_index, reason in sorted(result.unscored_reasons.items()):
            skipped.add_finding(f"{location}, turn {turn_index + 1}", f"it is unscored: {reason}", "unscored")
        turns = tuple(
            replace(turn, now=PLACEHOLDER_NOW) if needs_now and turn.now is None else turn for turn, _ in logged_turns
        )
        dialogue_id = conversation.id or str(number)
        while dialogue_id in ids:
            dialogue_id += f"-{number}"
        ids.add(dialogue_id)
        yield Dialogue(dialogue_id, turns, result.labels)


def _bind_location(skipped: Findings, location: str, category: str) -> Callable[[str], None]:
    return lambda message: skipped.add_finding(location, message, category)


def _hash_prefixes(messages: Sequence[_Message]) -> list[int]:
    """Returns a hash of each prefix of `messages` that has a tool call, the shortest first."""
    hashes, value = list[int](), 0
    for message in messages:
        value = hash((value, message.role, message.text, msgspec.json.encode(message.calls, order="sorted")))
        if hashes or message.calls:
            hashes.append(value)
    return hashes


def _build_turns(conversation: _Conversation, default_now: str | None) -> list[LoggedTurn]:
    """Returns a turn for each run of user messages, with the assistant's text before it and the calls after it."""
    first_timestamp = next((message.now for message in conversation.messages if message.now), None)
    now, system_texts = conversation.now or first_timestamp or default_now, list[str]()
    turns: list[LoggedTurn] = []
    messages = [message for message in conversation.messages if message.role != "assistant" or any(message[1:3])]
    for role, group in itertools.groupby(messages, key=lambda message: message.role):
        run = list(group)
        texts = [message.text for message in run if message.text]
        now = next((message.now for message in reversed(run) if message.now), now)
        if role == "user":
            with prefix_errors("a turn"):
                turns.append(LoggedTurn(Turn(" ".join(texts), " ".join(system_texts), now=now), []))
            system_texts = []
        elif role == "assistant":
            system_texts += texts
            if calls := [call for message in run for call in message.calls]:
                if turns:
                    turns[-1].call_groups.append(calls)
                else:
                    conversation.warnings.append("a tool call before the first user message is ignored.")
    if len(turns) > MAX_TURNS:
        raise InputError(f"the conversation has over {MAX_TURNS:,} turns, which is the limit.")
    return turns


def _read_conversations(path: epath.Path, skipped: Findings) -> Iterator[_Conversation]:
    """Streams the conversations at `path`. Consecutive lines that are single messages of one id form one."""
    seen_ids: set[str] = set()
    for message_id, group in itertools.groupby(_read_json_values(path, skipped), key=_get_message_group):
        if message_id is None:
            entries: Iterator[tuple[int, Any]] = group
        else:
            lines = list(itertools.islice(group, MAX_CONVERSATION_MESSAGES + 1))
            if message_id in seen_ids:
                raise InputError(
                    f'{path}, line {lines[0][0]}: the messages of the conversation "{truncate_name(message_id)}" are '
                    f"not consecutive. Give each a {_CONVERSATION_ID_KEYS[0]} and sort the lines by it."
                )
            seen_ids.add(message_id)
            entries = iter([(lines[0][0], {"id": message_id, "messages": [message for _, message in lines]})])
        for line_number, data in entries:
            try:
                yield _parse_conversation(data, line_number)
            except InputError as error:
                skipped.add_finding(f"{path}, line {line_number}", str(error))


def _get_message_group(entry: tuple[int, Any]) -> str | None:
    """Returns the conversation id of a line that is one message, "" if it has none, and None for any other line."""
    _, data = entry
    is_message = isinstance(data, dict) and "role" in data and "messages" not in data
    return (_get_id(data, _CONVERSATION_ID_KEYS) or "") if is_message else None


def _read_json_values(path: epath.Path, skipped: Findings) -> Iterator[tuple[int, Any]]:
    with prefix_errors(path), convert_read_errors():
        file = path.open("rb")
    with file:
        for line_number, text in split_json_values(file, str(path), allows_array=not _has_array_lines(file)):
            try:
                yield line_number, parse_json(decode_text(text).rstrip(), line_number)
            except InputError as error:
                skipped.add_finding(f"{path}, line {line_number}", str(error), "syntax")


def _has_array_lines(file: IO[bytes]) -> bool:
    """Returns whether `file` has an array on each line, and is not one array. It is rewound."""
    lines = filter(bytes.strip, iter(lambda: file.readline(MAX_LINE_BYTES), b""))
    first, second = next(lines, b"").strip(), next(lines, b"").strip()
    file.seek(0)
    return first.endswith(b"]") and second.startswith(b"[")


def _parse_conversation(data: Any, line_number: int) -> _Conversation:
    """Parses a list of messages, or a request with or without its response."""
    data = {"messages": data} if isinstance(data, list) else data
    if not isinstance(data, dict):
        raise InputError(f"expected a conversation, as in {_EXAMPLE}.")
    request = next((data[key] for key in ("request", "body") if isinstance(data.get(key), dict)), data)
    response = data["response"] if isinstance(data.get("response"), dict) else data
    items = request.get("messages", request.get("input"))
    items = [{"role": "user", "content": items}] if isinstance(items, str) and "messages" not in request else items
    if not isinstance(items, list):
        raise InputError(f'expected a list in "messages", as in {_EXAMPLE}.')
    items = [*items, *_list_response_items(response)]
    if len(items) > MAX_CONVERSATION_MESSAGES:
        raise InputError(f"the conversation has over {MAX_CONVERSATION_MESSAGES:,} messages, which is the limit.")
    warnings: list[str] = []
    messages = [message for item in items if item is not None for message in _parse_message(item, warnings)]
    containers = [each for each in (data, data.get("metadata"), response) if isinstance(each, dict)]
    now = next(filter(None, (_parse_timestamp(container, warnings) for container in containers)), None)
    tools = request.get("tools") or request.get("functions")
    return _Conversation(line_number, _get_id(data, (*_CONVERSATION_ID_KEYS, "id")), messages, tools, now, warnings)


def _list_response_items(response: Mapping[str, Any]) -> list[Any]:
    """Returns the messages in a response of Chat Completions, the Responses API or Anthropic's Messages API."""
    if isinstance(choices := response.get("choices"), list):
        return [choice.get("message") for choice in choices[:1] if isinstance(choice, dict)]
    if isinstance(output := response.get("output"), list):
        return output
    return [response] if response.get("role") == "assistant" and "content" in response else []


def _parse_message(item: Any, warnings: list[str]) -> Iterator[_Message]:
    """Yields what a message, or an item of the Responses API, adds to the conversation. Instructions add nothing."""
    if not isinstance(item, dict):
        raise InputError('each message must be an object with "role" and "content".')
    item_type = str(item.get("type") or "message")
    if item_type == "function_call":
        yield _Message("assistant", calls=(_parse_call(item),))
    elif item.get("role") is None and item_type != "message" and item_type not in _ROLES:
        yield from [_Message("tool")] if item_type.endswith("_output") else []  # or else reasoning, or a built-in tool
    elif (role := _ROLES.get(name := str(item.get("role") or item_type).strip().lower())) is None:
        cause = f'the role "{truncate_name(name)}"' if item.get("role") else 'no "role"'
        raise InputError(f"a message has {cause}. Use user, assistant, system or tool.")
    elif role == "tool":
        yield _Message("tool")
    elif role != "system":
        yield from _parse_content(role, item, warnings)


def _parse_content(role: str, message: Mapping[str, Any], warnings: list[str]) -> Iterator[_Message]:
    content, texts = message.get("content"), []
    with prefix_errors('"tool_calls"'):
        calls = [_parse_call(call) for call in convert_to_type(message.get("tool_calls") or [], list[dict[str, Any]])]
    if isinstance(message.get("function_call"), dict):
        calls.append(_parse_call(message["function_call"]))
    has_media = False
    for part in content if isinstance(content, list) else [content or message.get("refusal") or content]:
        part = part if isinstance(part, dict) else {"text": part}
        if (part_type := part.get("type")) in _TEXT_PART_TYPES:
            text = part.get("text", part.get("refusal"))
            if not isinstance(text, str | int | float | None) or (text is None and part.keys() - {"text", "type"}):
                raise InputError('a message\'s "content" must be a string, or a list of parts with "type" and "text".')
            texts.append("" if text is None else format_scalar(text).strip())
        elif part_type == "tool_use":
            calls.append(_parse_call(part))
        elif part_type == "tool_result":
            yield _Message("tool")
        elif role == "user":
            has_media = True
            warnings.append(f'a user\'s content part of the type "{truncate_name(str(part_type))}" is ignored.')
    if (text := " ".join(filter(None, texts))) or calls or has_media:
        yield _Message(role, text, tuple(calls), _parse_timestamp(message, warnings))


def _parse_call(call: Mapping[str, Any]) -> ToolCall:
    """Returns the call, whose arguments are None unless they are a JSON object."""
    call = next((call[key] for key in ("function", "custom") if isinstance(call.get(key), dict)), call)
    arguments = next((call[key] for key in ("arguments", "input", "args") if call.get(key) is not None), None)
    if isinstance(arguments, str):
        with contextlib.suppress(InputError):
            arguments = parse_json(arguments.strip() or "{}")
    return ToolCall(str(call.get("name") or ""), arguments if isinstance(arguments, dict) else None)


def _parse_timestamp(fields: Mapping[str, Any], warnings: list[str]) -> str | None:
    """Returns the first timestamp in `fields` as a local time. Unix time, in seconds or milliseconds, gives UTC."""
    key = next((key for key in _TIMESTAMP_KEYS if fields.get(key) not in (None, "")), None)
    if key is None:
        return None
    with contextlib.suppress(ValueError, TypeError, OverflowError, OSError):
        if (seconds := float(fields[key])) >= _MIN_EPOCH_SECONDS:
            seconds /= 1000 if seconds >= _MIN_EPOCH_MILLISECONDS else 1
            return format_local_time(datetime.fromtimestamp(seconds, UTC))
    with contextlib.suppress(InputError):
        return format_local_time(fields[key])
    warnings.append(f'"{key}" is ignored: it is neither Unix time nor ISO 8601, such as "2027-03-15T10:20".')
    return None


def _get_id(fields: Mapping[str, Any], keys: Sequence[str]) -> str | None:
    ids = (fields.get(key) for key in keys)
    return next(
        (format_scalar(each).strip() for each in ids if isinstance(each, str | int | float) and each != ""), None
    )
