"""A row's conversation, in OpenAI's spelling (`messages`) or ShareGPT's (`conversations`)."""

import unicodedata
from typing import Any

from gpt2kit.data.tables import Row, Table
from gpt2kit.errors import ArgumentError
from gpt2kit.generation.chat import check_messages
from gpt2kit.training.tasks.rows import Record, Turn

COLUMNS = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")


def read_conversation(table: Table, row: Row, column: str) -> Record:
    """The row's turns, up to the last that is learned. With an empty turn or no answer, it has no turns."""
    messages = table.nested(row, column)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise table.error(
            row, f'{column!r} must be a list like [{{"role": "user", "content": "Hello"}}, ...]'
        )
    system_column = table.find("system")
    if system_column and (system := table.text(row, system_column)).strip():
        messages = [{"role": "system", "content": system}, *messages]
    try:
        turns = _turns(messages)
    except ArgumentError as error:
        raise table.error(row, str(error)) from None
    while turns and not turns[-1].is_learned:
        turns.pop()
    if not all(turn.content for turn in turns):
        turns = []
    asked = " ".join(turn.content for turn in turns if turn.role != "assistant")
    answered = " ".join(turn.content for turn in turns if turn.role == "assistant")
    return Record(row, asked, answered, turns=tuple(turns))


def _turns(messages: list[dict[str, Any]]) -> list[Turn]:
    turns = []
    for message, checked in zip(messages, check_messages(list(map(_as_openai, messages))), strict=True):
        content = unicodedata.normalize("NFC", checked["content"]).strip()
        # OpenAI's files mark an answer that is context, not an example to follow, with a weight of 0.
        is_learned = checked["role"] == "assistant" and message.get("weight") != 0
        turns.append(Turn(checked["role"], content, is_learned))
    return turns


def _as_openai(message: dict[str, Any]) -> dict[str, Any]:
    role = str(message.get("role", message.get("from"))).strip().lower()
    content = message.get("content", message.get("value")) or ""
    tools = {name: message[name] for name in ("tool_calls", "function_call") if message.get(name)}
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": content, **tools}
