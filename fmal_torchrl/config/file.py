"""A YAML file of options, read as the ``key=value`` words that it stands for."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import yaml

from fmal_torchrl.config.syntax import kept_whole

MOST_BYTES, MOST_VALUES, MOST_DEPTH = 100_000, 20_000, 16


def read_config_file(path: Path) -> dict[str, str]:
    """Values stay text, so that YAML's own guesses (``5e6`` is text, ``010`` is 8) change nothing."""
    try:
        with path.expanduser().open("rb") as file:  # From bytes, YAML honours a BOM.
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES // 1000} kB")
        return _options_in(content)
    except OSError as error:
        raise ValueError(f"Cannot read config={path}: {error.strerror}.") from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise ValueError(f"config={path} is not valid YAML in UTF-8 or UTF-16: {error}") from error
    except ValueError as error:
        raise ValueError(f"Cannot read config={path}: {error}.") from error


def _options_in(content: bytes) -> dict[str, str]:
    steps = (
        isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        for event in yaml.parse(content, yaml.BaseLoader)
    )
    if any(depth > MOST_DEPTH for depth in itertools.accumulate(steps)):
        raise ValueError(f"it is nested more than {MOST_DEPTH} deep")
    root = yaml.compose(content, yaml.BaseLoader)
    if root is None or root.value == "":
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it must hold lines such as `steps_per_task: 5M`, with a space after the colon")
    if next(itertools.islice(_nodes(root, 0), MOST_VALUES, None), None):
        raise ValueError(f"with its aliases written out, it has more than {MOST_VALUES:,} values")
    given: dict[str, str] = {}
    for key, text in _entries(root, ""):
        if key in given:
            raise ValueError(f"it sets {key} twice. Keep one")
        given[key] = text
    return given


def _nodes(node: yaml.Node, depth: int) -> Iterator[yaml.Node]:
    if depth > MOST_DEPTH:
        raise ValueError(f"an alias in it refers to itself, or is nested more than {MOST_DEPTH} deep")
    yield node
    if not isinstance(node, yaml.ScalarNode):
        for child in itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
            yield from _nodes(child, depth + 1)


def _pairs(section: yaml.Node) -> list[tuple[str, yaml.Node]]:
    """A mapping's own entries, then those that its merge keys add."""
    if not isinstance(section, yaml.MappingNode):
        raise ValueError("a merge key (<<) takes a mapping, or a list of mappings")
    pairs = [(_text(key), value) for key, value in section.value if key.value != "<<"]
    for merged in (value for key, value in section.value if key.value == "<<"):
        for source in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
            known = {name.lower() for name, _ in pairs}
            pairs += [(name, value) for name, value in _pairs(source) if name.lower() not in known]
    return pairs


def _entries(section: yaml.Node, prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in _pairs(section):
        name = prefix + key.lower()
        if isinstance(value, yaml.MappingNode) and name != "tasks":
            yield from _entries(value, f"{name}.")
        else:
            yield name, _text(value)


def _text(node: yaml.Node, *, nested: bool = False) -> str:
    if isinstance(node, yaml.SequenceNode):
        return f"[{','.join(_text(item, nested=True) for item in node.value)}]"
    if isinstance(node, yaml.MappingNode):
        return "{" + ",".join(f"{key}:{_text(value, nested=True)}" for key, value in _pairs(node)) + "}"
    # JSON writes an emoji as two escapes, which YAML leaves apart.
    text = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
    return kept_whole(text) if nested else text
