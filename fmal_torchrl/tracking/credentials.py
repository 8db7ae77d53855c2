"""Keeping the secrets in a tracking URI out of everything that is printed."""

import re
from urllib.parse import unquote

_USER = re.compile(r"(?<=://)(?!/).*@|^(?!.*://).*@")
_QUERY = re.compile(r"[?#;].*")
_SHORTEST_TOKEN = 4  # Replacing shorter values of a query, such as 1, would garble a message.


def public_part(uri: str) -> str:
    """``uri`` without its user and its query."""
    if (user := _USER.search(uri)) and re.search(r"[?;].*=", user[0]):  # That @ may be inside a query.
        return uri[: user.start()] + "***"
    return _QUERY.sub("", _USER.sub("", uri))


def without_secrets(text: str, uri: str) -> str:
    user = match[0].removesuffix("@") if (match := _USER.search(uri)) else ""
    # A parser may have cut a password at any of these characters, and quoted one piece.
    pieces = [user, *re.split("[/?#@:]", user.partition(":")[2])]
    for entry in re.split("[?#;&]", match[0]) if (match := _QUERY.search(uri)) else ():
        pieces += [piece for piece in (entry, *re.split("[=@]", entry)[1:]) if len(piece) >= _SHORTEST_TOKEN]
    for secret in sorted({form for piece in pieces if piece for form in (piece, unquote(piece))}, key=len)[::-1]:
        text = text.replace(secret, "***")
    return text
