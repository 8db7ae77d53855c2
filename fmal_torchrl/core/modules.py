"""Running and copying a user's network, whatever modes the caller is in."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn


def device_of(module: nn.Module) -> torch.device:
    return next(module.parameters(), torch.empty(0)).device


def bytes_of(module: nn.Module) -> int:
    return sum(values.nbytes for values in module.state_dict().values() if isinstance(values, Tensor))


def weight_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([values.flatten() for values in tensors])


def flat_gradient(parameters: Iterable[Tensor]) -> Tensor:
    return flat(torch.zeros_like(each) if each.grad is None else each.grad for each in parameters)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode, so that dropout and batch statistics neither blur the result nor change."""
    training = [part for part in module.modules() if part.training]
    for part in training:
        object.__setattr__(part, "training", False)  # Module.__setattr__ is slow, and this runs every update.
    try:
        yield
    finally:
        for part in training:
            object.__setattr__(part, "training", True)


@contextmanager
def plain_modes(device: torch.device) -> Iterator[None]:
    """Sets the caller's autocast and inference mode aside, which would make a result depend on who asks for it."""
    with (
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
        # A network's own autocast would otherwise keep its first cast of each weight until this block ends.
        torch.autocast(device.type, enabled=False, cache_enabled=False),
    ):
        yield


@contextmanager
def fixed_weights(device: torch.device) -> Iterator[None]:
    """A stretch of inference, within which a network that uses autocast casts its weights only once."""
    # Autocast keeps its casts until the outermost block ends, even if that block is disabled.
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False, cache_enabled=True):
            yield
    finally:
        torch.clear_autocast_cache()


def usable_by_autograd(values: Tensor) -> Tensor:
    return values.clone() if not torch.compiler.is_compiling() and values.is_inference() else values


class _OneProcess(nn.Module):
    """Stands in for ``DistributedDataParallel``, under the same names."""

    module: nn.Module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def copy_of[Network: nn.Module](network: Network) -> Network:
    """A deep copy in evaluation mode, which belongs to this process alone."""
    memo: dict[int, Any] = {}
    for part in network.modules():
        # Pruning and the older weight norms keep a computed weight, which they compute again at each call.
        computed = (value for value in vars(part).values() if isinstance(value, Tensor) and not value.is_leaf)
        memo |= {id(value): value.detach().clone() for value in computed}
    for part in network.modules():
        if isinstance(part, nn.parallel.DistributedDataParallel):
            memo[id(part)] = stand_in = _OneProcess()
            stand_in.module = copy.deepcopy(part.module, memo)
    return copy.deepcopy(network, memo).eval()


def flags_of(network: nn.Module) -> dict[str, list[str]]:
    """What ``state_dict()`` leaves out: the parameters that are frozen, and the modules in evaluation mode."""
    frozen = [name for name, parameter in network.named_parameters() if not parameter.requires_grad]
    return {"frozen": frozen, "evaluating": [name for name, part in network.named_modules() if not part.training]}


def set_flags[Network: nn.Module](network: Network, flags: Mapping[str, list[str]]) -> Network:
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(name not in flags["frozen"])
    for name, part in network.named_modules():
        part.training = name not in flags["evaluating"]
    return network


def refuse_recurrent(actor: TensorDictModuleBase) -> None:
    if "is_init" in actor.in_keys or any(isinstance(key, tuple) and key[0] == "next" for key in actor.out_keys):
        raise ValueError(
            "FMAL replays single states, so it cannot use a recurrent actor. Give the actor its history with "
            "CatFrames instead."
        )


def require_keys(
    batch: TensorDictBase,
    keys: Iterable[NestedKey],
    remedy: str = "Pass a sample of a TaskMemory recorded with this actor",
) -> None:
    for key in keys:
        if batch.get(key, None) is None:
            raise KeyError(
                f"The batch has no {key!r}; it has {list(batch.keys(True, True))}. {remedy}, or name your own "
                "entries with set_keys()."
            )
