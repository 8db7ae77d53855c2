"""Feature Map Attention Loss (FMAL) for continual reinforcement learning in TorchRL."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fmal_torchrl.library import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if importlib.util.find_spec(f"{__name__}.{name}"):  # `from fmal_torchrl import recipe` asks here first.
        return importlib.import_module(f"{__name__}.{name}")
    # Loaded on first use, because the commands must configure OpenMP before torch is imported.
    return getattr(importlib.import_module("fmal_torchrl.library"), name)


def __dir__() -> list[str]:
    return __getattr__("__all__")
