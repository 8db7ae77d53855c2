"""Lists and mappings as typed in a shell: ``[starpilot,{game:coinrun,num_levels:50}]``."""

import re
from contextlib import suppress
from typing import Any

_TOKEN = re.compile(r"""\s*('[^']*'|"[^"]*"|[\[\]{},]|[^\[\]{},]+)""")
_CLOSING = {"[": "]", "{": "}"}
_DEEPEST = 8


def parse_values(text: str) -> list[Any]:
    """The values between the outermost commas. Numbers, ``true``, ``false`` and ``null`` are text only in quotes."""
    return _items(text.strip(), "", 0)[0]


def written(value: Any) -> str:
    """The text that :func:`parse_values` reads as ``value``."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(written, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{written(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    return quoted(value) if _scalar(value.strip()) != value else kept_whole(value)


def kept_whole(text: str) -> str:
    """In quotes, if it would otherwise be split."""
    return quoted(text) if not text or re.search(r"[\[\]{},]", text) else text


def quoted(text: str) -> str:
    return f'"{text}"' if "'" in text else f"'{text}'"


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _items(text: str, closing: str, depth: int) -> tuple[list[Any], str]:
    """Reads up to ``closing``, and returns what follows it. Within braces, each item is a key and its value."""
    items: list[Any] = []
    while not (text.startswith(closing) if closing else not text):
        if closing == "}":
            key, colon, text = text.partition(":")
            if not colon or not (key := unquoted(key.strip())).isidentifier() or key in dict(items):
                raise ValueError("within braces, write each setting once, as name:value")
        value, text = _value(text, depth)
        items.append((key, value) if closing == "}" else value)
        if text.startswith(","):
            text = text[1:].lstrip()
        elif not (text.startswith(closing) if closing else not text):
            raise ValueError(f"expected a comma or {closing or 'the end'} at {text[:20]!r}")
    return items, text[1:].lstrip()


def _value(text: str, depth: int) -> tuple[Any, str]:
    if not (match := _TOKEN.match(text)) or match[1] in ",]}" or depth > _DEEPEST:
        raise ValueError(f"expected a value at {text[:20]!r}")
    token, rest = match[1].strip(), text[match.end() :].lstrip()
    if token not in _CLOSING:
        return _scalar(token), rest
    items, rest = _items(rest, _CLOSING[token], depth + 1)
    return (dict(items) if token == "{" else items), rest


def _scalar(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), unquoted(text.strip()))
