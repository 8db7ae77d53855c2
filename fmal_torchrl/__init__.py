"""Feature Map Attention Loss (FMAL) for continual reinforcement learning in TorchRL."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fmal_torchrl.library import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # Loaded on first use, because the commands must configure OpenMP before torch is imported.
    return getattr(importlib.import_module("fmal_torchrl.library"), name)


def __dir__() -> list[str]:
    return __getattr__("__all__")
