"""Counting, saving and restoring a method's attributes, so that a resumed method is the one that stopped."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fmal_torchrl.core.modules import copy_of, device_of, flags_of, set_flags
from fmal_torchrl.memory.reservoirs import UnrollReservoir

_TAG = "fmal-torchrl"  # It begins each tuple that stands for something that a checkpoint cannot hold as it is.
_COPIED = ("actor", "agent", "agent.cnn", "agent.hidden", "agent.policy_output", "agent.value_output")


class Attributes:
    """What only refers to the method's ``run``, or to a part of its agent, is saved by name and not counted."""

    def __init__(self, run: Any) -> None:
        agent, self._device = run.agent, device_of(run.agent)
        parts = (*agent.named_modules(prefix="agent"), *agent.named_parameters("agent"), *agent.named_buffers("agent"))
        self._shared = {"run": run, **vars(run), **dict(parts)}
        self._names = {id(value): name for name, value in self._shared.items() if not isinstance(value, int)}

    def nbytes(self, value: Any) -> int:
        own = (leaf for leaf in tree_leaves(value) if id(leaf) not in self._names)
        return sum(
            leaf.nbytes if hasattr(leaf, "nbytes") else self.nbytes(leaf.state_dict()) if has_state(leaf) else 0
            for leaf in own
        )

    def saved(self, value: Any) -> Any:
        """A copy, since a checkpoint may be written after training has gone on."""
        if id(value) in self._names:
            return _TAG, "shared", self._names[id(value)]
        match value:
            case nn.Parameter():
                return _TAG, "parameter", value.detach().clone(), value.requires_grad
            case Tensor():
                return value.detach().clone()
            case np.ndarray() | np.generic():
                return _TAG, "array", torch.tensor(np.array(value))
            case TensorDictBase():
                return _TAG, "tensordict", self.saved(value.to_dict()), list(value.batch_size)
            case dict():
                return {self.saved(key): self.saved(item) for key, item in value.items()}
            case list() | tuple() | set() | deque():
                kind = next(kind for kind in (list, tuple, set, deque) if isinstance(value, kind))
                return _TAG, kind.__name__, [*map(self.saved, value)], getattr(value, "maxlen", None)
            case UnrollReservoir():  # It is large, and changes only just before its state is taken.
                return _TAG, "object", value.state_dict(), None, None
        if not has_state(value):
            return value
        state = tree_map_only(Tensor, lambda values: values.detach().clone(), value.state_dict())
        return (
            _TAG,
            "object",
            state,
            self._original_of(value),
            flags_of(value) if isinstance(value, nn.Module) else None,
        )

    def restored(self, state: Any, present: Any, where: str) -> Any:
        """Parameters, objects and dictionaries that ``__init__`` has made are filled, since others may hold them."""
        match state:
            case Tensor():
                return state.to(self._device)
            case dict():
                old = dict(present) if isinstance(present, dict) else {}
                filled = present if isinstance(present, dict) else {}
                filled.clear()
                for stored, item in state.items():
                    key = self.restored(stored, None, where)
                    filled[key] = self.restored(item, old.get(key), where)
                return filled
            case (str(tag), kind, content, *details) if tag == _TAG:
                return self._made(kind, content, details, present, where)
        return state

    def migrated(self, stored: tuple[bool, Any], present: Any) -> Any:
        """An attribute of a checkpoint up to format 2, which held copies in place of references."""
        is_object, state = stored
        if (leaves := tree_leaves(present)) and all(id(leaf) in self._names for leaf in leaves):
            return self.saved(present)
        if isinstance(present, nn.Parameter):
            return _TAG, "parameter", state, present.requires_grad
        moved = tree_map_only(Tensor, lambda values: values.to(self._device), state)
        return (_TAG, "object", state, None, None) if is_object else moved

    def objects(self, attributes: Mapping[str, Any], *, copies: bool) -> Counter[str]:
        """For each attribute, the number of its objects. A resume needs ``__init__`` to have made all but copies."""
        leaves = ((name, leaf) for name, value in attributes.items() for leaf in tree_leaves(value))
        return Counter(
            name
            for name, leaf in leaves
            if has_state(leaf) and id(leaf) not in self._names and (copies or not self._original_of(leaf))
        )

    def _original_of(self, value: Any) -> str | None:
        """The part of the agent that ``value`` is a copy of, if any."""
        alike = (name for name in _COPIED if type(value) is type(self._shared[name]))
        return next((name for name in alike if repr(value) == repr(self._shared[name])), None)

    def _made(self, kind: str, content: Any, details: list[Any], present: Any, where: str) -> Any:
        match kind:
            case "shared":
                return self._shared[content]
            case "array":
                return content.numpy()[()]
            case "tensordict":
                return TensorDict(content, *details)
            case "parameter":
                parameter = present if isinstance(present, nn.Parameter) else nn.Parameter()
                parameter.data = content.to(self._device)
                return parameter.requires_grad_(*details)
            case "object":
                original, flags = details
                if not has_state(present) and not original:
                    raise ValueError(f"To resume, __init__ must create the object in {where}.")
                made = present if has_state(present) else copy_of(self._shared[original])
                made.load_state_dict(content)
                return set_flags(made, flags) if flags else made
        old = dict(enumerate(present)) if isinstance(present, list | tuple | deque) else {}
        items = [self.restored(item, old.get(index), where) for index, item in enumerate(content)]
        return deque(items, *details) if kind == "deque" else {"list": list, "tuple": tuple, "set": set}[kind](items)


def has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, TensorDictBase)
