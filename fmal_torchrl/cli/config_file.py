"""A YAML file of options, read as the ``key=value`` words that it stands for."""

from collections.abc import Iterator
from pathlib import Path

import yaml


def read_config_file(path: Path) -> dict[str, str]:
    """Values stay text, so that YAML's own guesses (``5e6`` is text, ``010`` is 8) change nothing."""
    try:
        root = yaml.compose(path.expanduser().read_bytes(), yaml.BaseLoader)  # From bytes, it honours a BOM.
    except OSError as error:
        raise ValueError(f"Cannot read config={path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise ValueError(f"config={path} is not valid YAML in UTF-8 or UTF-16: {error}") from error
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"config={path} must hold lines such as `steps_per_task: 5M`, with a space after the colon.")
    given: dict[str, str] = {}
    for key, text in _entries(root, ""):
        if key.lower() in map(str.lower, given):
            raise ValueError(f"config={path} sets {key} twice. Keep one.")
        given[key] = text
    given.pop("format_version", None)  # So that a run's config.json serves too.
    return given


def _entries(section: yaml.MappingNode, prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in section.value:
        name = prefix + _text(key)
        if isinstance(value, yaml.MappingNode) and name.lower() != "tasks":
            yield from _entries(value, f"{name}.")
        else:
            yield name, _text(value)


def _text(node: yaml.Node) -> str:
    if isinstance(node, yaml.SequenceNode):
        return f"[{','.join(map(_text, node.value))}]"
    if isinstance(node, yaml.MappingNode):
        return "{" + ",".join(f"{_text(key)}:{_text(value)}" for key, value in node.value) + "}"
    return node.value
