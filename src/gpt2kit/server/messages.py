"""OpenAI's chat messages, as the plain roles and texts that a chat template takes."""

from typing import Any

from gpt2kit.server.errors import ApiError, quoted
from gpt2kit.server.schema import unsupported

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def plain_messages(messages: list[dict[str, Any]]) -> list[dict[str, str]]:
    """Each message as `{"role", "content"}`. Tools, images and the like are refused by name."""
    return [_plain(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _plain(message: dict[str, Any], place: str) -> dict[str, str]:
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        fault = f"{place}.role must be one of {', '.join(_ROLES)}, not {quoted(str(role))}"
        raise ApiError(400, fault, f"{place}.role")
    _refuse_other_fields(message, {"role", "content"}, place)
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_text_of(part, f"{place}.content[{index}]") for index, part in enumerate(content))
    if not isinstance(content, str):
        raise ApiError(400, f"{place}.content must be a string or a list of text parts", f"{place}.content")
    return {"role": _ROLES[role], "content": content}


def _text_of(part: Any, place: str) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(kind, str) and kind != "text":
        raise unsupported(f"{place}.{kind}", "GPT-2 reads text alone")
    if kind != "text" or not isinstance(part.get("text"), str):
        raise ApiError(400, f'{place} must be an object such as {{"type": "text", "text": "Hello"}}', place)
    _refuse_other_fields(part, {"type", "text"}, place)
    return part["text"]


def _refuse_other_fields(fields: dict[str, Any], known: set[str], place: str) -> None:
    """Empty ones pass, as clients send an earlier answer back with its null `refusal` and `tool_calls`."""
    for name in sorted(fields.keys() - known):
        if fields[name]:
            raise unsupported(f"{place}.{name}")
