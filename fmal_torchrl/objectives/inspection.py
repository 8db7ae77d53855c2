"""Looking at an actor before any work depends on it."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

from fmal_torchrl.core.modules import copy_of, device_of, plain_modes
from fmal_torchrl.objectives.actor import actor_attention, actor_feature_maps, find_logits_key
from fmal_torchrl.objectives.features import layer_name


def describe_layer(actor: TensorDictModuleBase, states: TensorDictBase, layer: nn.Module | str | None = None) -> str:
    """Says which feature map the losses and the memory take, given any states, such as ``env.reset()``."""
    outputs: list[tuple[str, Any]] = []

    def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        outputs.append((f"{name!r} ({type(module).__name__})", output))

    with ExitStack() as hooks:
        for name, module in actor.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(note, name)))
        maps, _ = actor_feature_maps(actor, states.reshape(-1)[:1], find_logits_key(actor), layer_name(actor, layer))
    shape = list(maps[-1].shape[1:])
    on_the_way = [(name, output) for name, output in outputs if any(output is each for each in maps)]
    if giving_it := [name for name, output in on_the_way if output is maps[-1]]:
        return f"{shape}, the output of {giving_it[-1]}"
    return f"{shape}, computed by functions after {on_the_way[-1][0] if on_the_way else 'the last convolution'}"


def require_usable(actor: TensorDictModuleBase, state: TensorDictBase, layer: str | None, *, maps: bool) -> None:
    """Refuses now an actor that would otherwise fail only in the next task, or in adaptation."""
    with plain_modes(device_of(actor)), torch.enable_grad():
        try:
            trial = copy_of(actor)
        except (TypeError, RuntimeError) as error:
            raise ValueError(
                f"The actor cannot be copied, which adaptation needs: {error}. Keep locks, files and the like "
                "outside the network."
            ) from error
        attention, _ = actor_attention(trial, state, torch.zeros(1, dtype=torch.long), find_logits_key(actor), layer)
        if not maps:
            return
        remedy = "or if no loss is to read attention maps, use TaskMemory(maps=False)"
        if attention.numel() == 1:
            raise ValueError(f"A 1x1 attention map has no layout to hold. Name an earlier layer=, {remedy}.")
        try:
            attention.sum().backward()
        except RuntimeError as error:
            raise ValueError(
                f"The FAM loss needs second derivatives of the layers after the CNN: {error}. Replace that "
                f"operation, {remedy}."
            ) from error
