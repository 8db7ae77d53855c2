"""A task's network in a few percent of its bytes.

A packed network is a deflated safetensors file. Its weights are rounded to small integers, and its largest dense
layer is a sum of components in order of importance, so that dropping the last ones makes it smaller.
"""

import bisect
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from safetensors.torch import load, save
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fmal_torchrl.core.modules import copy_of
from fmal_torchrl.objectives.actor import actor_logits, find_logits_key
from fmal_torchrl.objectives.attention import action_indices

FITTED_STATES = 2048
# Rounding steps, as shares of a row's root mean square. Errors average out over a component's many inputs.
_STEP, _INPUT_STEP = 0.15, 0.7
_LEAST_COMPONENTS = 6
_DEFLATED_AT_WORST = 1.01
_CHUNK = 256


def fitted_states(episodes: int) -> int:
    """How many states to draw from that many episodes for :func:`pack_network`."""
    return min(FITTED_STATES, 16 * episodes)


def pack_network(policy: TensorDictModuleBase, states: TensorDictBase, room: int) -> Tensor | None:
    """At most ``room`` bytes that act as ``policy`` does near ``states``, or None if that is too few."""
    return _fit(_parts(policy, states), room)


def sure_room(policy: TensorDictModuleBase, states: TensorDictBase) -> tuple[int, int]:
    """Room for the fewest components and for all, whatever the weights of this policy's layers turn out to be."""
    parts = _parts(policy, states)
    least, most = (math.ceil(_DEFLATED_AT_WORST * len(_file(parts, count))) for count in (_LEAST_COMPONENTS, None))
    return least, most


def shrink_packed(packed: Tensor, room: int) -> Tensor | None:
    return packed if len(packed) <= room else _fit(_inflate(packed), room)


def unpack_network(packed: Tensor, actor: TensorDictModuleBase) -> TensorDictModuleBase:
    """A copy of ``actor``, which must have the packed network's layers, with that network's weights."""
    restored, parts, weights = copy_of(actor), _inflate(packed), {}
    for key, values in parts.items():
        kind, _, name = key.partition("/")
        if kind == "exact":
            weights[name] = values
        elif kind == "codes":
            weights[name] = values * parts[f"steps/{name}"]
        elif kind == "mean":
            outputs = (parts["component/outputs"] * parts["component/output_steps"]).T
            weights[f"{name}.weight"] = outputs @ (parts["component/inputs"] * parts["component/input_steps"])
            weights[f"{name}.bias"] = values - outputs @ parts["component/means"]
    targets = _tensors(restored)
    if {name: each.shape for name, each in targets.items()} != {name: each.shape for name, each in weights.items()}:
        raise ValueError("The memory's networks were packed from an actor with other layers than this one's.")
    for name, values in targets.items():
        values.copy_(weights[name])
    return restored


def _parts(policy: TensorDictModuleBase, states: TensorDictBase) -> dict[str, Tensor]:
    rounded, weights, parts = copy_of(policy), dict(policy.named_parameters()), {}
    for name, values in _tensors(rounded).items():
        if name in weights and values.ndim > 1 and values[0].numel() > 1:
            parts[f"codes/{name}"], parts[f"steps/{name}"] = _round(values, _STEP)
            values.copy_(parts[f"codes/{name}"] * parts[f"steps/{name}"])
        else:
            parts[f"exact/{name}"] = values
    dense = {n: each for n, each in policy.named_modules() if isinstance(each, nn.Linear) and each.bias is not None}
    largest = max(dense, key=lambda name: dense[name].weight.numel(), default="")
    if f"codes/{largest}.weight" in parts and (seen := _observe(policy, largest, states)):
        inputs, effect = seen
        del parts[f"codes/{largest}.weight"], parts[f"steps/{largest}.weight"], parts[f"exact/{largest}.bias"]
        parts |= _components(dense[largest], inputs, effect, _observe(rounded, largest, states)[0].mean(0))
        parts[f"mean/{largest}"] = parts.pop("mean")
    return {name: values.to("cpu", memory_format=torch.contiguous_format) for name, values in parts.items()}


class _Watching(TorchFunctionMode):
    """Notes what goes through one dense layer. A module hook would also see whatever a subclass does around it."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.inputs: list[Tensor] = []
        self.probes: list[Tensor] = []  # Zeros added to the outputs, whose gradient survives an in-place activation.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is not nn.functional.linear or args[1] is not self.layer.weight:
            return result
        self.inputs.append(args[0].detach().flatten(0, -2).float())
        self.probes.append(torch.zeros_like(result, requires_grad=True))
        return result + self.probes[-1]


def _observe(policy: TensorDictModuleBase, layer: str, states: TensorDictBase) -> tuple[Tensor, ...]:
    """The layer's inputs, and each output's effect on the likelihood of the actions. Empty if it never runs."""
    inputs: list[Tensor] = []
    gradients: list[Tensor] = []
    for chunk in states[:FITTED_STATES].split(_CHUNK):
        with torch.enable_grad():
            with _Watching(policy.get_submodule(layer)) as watching:
                logits = actor_logits(policy, chunk, find_logits_key(policy))
            if not watching.inputs:
                return ()
            actions = action_indices(chunk["action"].to(logits.device, copy=True), logits)
            surprise = nn.functional.cross_entropy(logits, actions, reduction="sum")
        gradients += torch.autograd.grad(surprise, watching.probes, materialize_grads=True)
        inputs += watching.inputs
    return torch.cat(inputs), torch.cat([each.flatten(0, -2) for each in gradients]).float().square().mean(0).sqrt()


def _components(layer: nn.Linear, inputs: Tensor, effect: Tensor, rounded_mean: Tensor) -> dict[str, Tensor]:
    """The principal components of the layer's outputs, each output weighted by its effect.

    They are centred on the mean input of the rounded network, which cancels most of what rounding did to it.
    """
    # Without a floor, a unit that is never active would get the others' rounding errors many times over, and wake.
    weight, effect = layer.weight.detach().float(), (effect / effect.mean()).nan_to_num(1).clamp(min=0.5)
    outputs = inputs @ weight.T
    weighted = ((outputs - outputs.mean(0)) * effect).double()
    directions = torch.linalg.eigh(weighted.T @ weighted).eigenvectors.flip(1).T.float()
    # An input that never changes is part of the mean, and its zeros deflate to almost nothing.
    readings, reading_steps = _round((directions * effect) @ weight * (inputs != inputs[0]).any(0), _INPUT_STEP)
    writings, writing_steps = _round(directions / effect, _STEP)
    return {
        "component/inputs": readings,
        "component/input_steps": reading_steps,
        "component/outputs": writings,
        "component/output_steps": writing_steps,
        "component/means": (readings * reading_steps) @ rounded_mean,
        "mean": outputs.mean(0) + layer.bias.detach().float(),
    }


def _round(values: Tensor, step: float) -> tuple[Tensor, Tensor]:
    """Integers, and for each row the step that they count."""
    rows = values.flatten(1).float()
    steps = torch.maximum(step * rows.square().mean(1).sqrt(), rows.abs().amax(1) / 127).clamp(min=1e-30)
    steps = steps.view(-1, *[1] * (values.ndim - 1))
    return (values / steps).round().to(torch.int8), steps


def _fit(parts: dict[str, Tensor], room: int) -> Tensor | None:
    """The file with the most components that fits."""

    def deflate(count: int) -> bytes:
        # The integers have no repeats to find, and short blocks let each layer have a code of its own.
        coder = zlib.compressobj(memLevel=6, strategy=zlib.Z_HUFFMAN_ONLY)
        return coder.compress(_file(parts, count)) + coder.flush()

    most = len(parts.get("component/means", ()))
    counts = range(min(_LEAST_COMPONENTS, most), most + 1)
    fitting = bisect.bisect_left(counts, True, key=lambda count: len(deflate(count)) > room)
    return torch.frombuffer(bytearray(deflate(counts[fitting - 1])), dtype=torch.uint8) if fitting else None


def _file(parts: dict[str, Tensor], components: int | None) -> bytes:
    kept = {name: values[:components] if name.startswith("component/") else values for name, values in parts.items()}
    return save({name: values.clone() for name, values in kept.items()})


def _inflate(packed: Tensor) -> dict[str, Tensor]:
    return load(zlib.decompress(packed.numpy().tobytes()))


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: values.detach() for name, values in (*module.named_parameters(), *module.named_buffers())}
