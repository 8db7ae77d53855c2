"""Finding the CNN's output inside any actor, without changing the actor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_PERMUTING = {"permute", "transpose", "movedim", "moveaxis", "swapaxes", "swapdims"}
_RESHAPING = {"view", "reshape"}
# Each axis has its own number as its size, so that permuting this tensor shows where the axes went.
_AXES = torch.empty(0, 1, 2, 3)


class FeatureTracker(TorchFunctionMode):
    """Follows each convolution's output through activations, additions and pooling until it is flattened.

    Module hooks would miss the steps that a network writes as functions, such as ``F.relu(x + y)``.

    Attributes:
        maps: every feature map on the way, as ``[B, K, H, W]``. The last is the CNN's output.
    """

    def __init__(self) -> None:
        super().__init__()
        self.maps: list[Tensor] = []
        self.settled = False
        self.convolved_to_a_point = False
        self._newest: Tensor | None = None
        self._axes = _AXES

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.settled or not isinstance(result, Tensor) or result.ndim != 4:
            return result
        if func is torch.conv2d or (func is Tensor.to_dense and args[0].is_mkldnn):
            if func is torch.conv2d and result.shape[2:].numel() == 1 and self._reads_newest([*args, *kwargs.values()]):
                self.convolved_to_a_point = True
            if not result.requires_grad:
                result = result.requires_grad_().clone()  # A frozen CNN still has attention maps.
            return self._follow(result, _AXES)
        if not self._reads_newest([*args, *kwargs.values()]):
            return result
        if func.__name__ in _PERMUTING:
            self._newest, self._axes = result, func(self._axes, *args[1:], **kwargs)
            return result
        if func.__name__ in _RESHAPING and result.shape != args[0].shape:
            return result
        return self._follow(result, self._axes)

    def settle(self, layer: nn.Module, inputs: Any, output: Any) -> Any:
        """A forward hook that makes ``layer`` the end of the CNN."""
        self.settled = True
        if isinstance(output, Tensor) and output.ndim == 4:
            self.maps.append(output)
            return output.clone()  # An in-place activation may follow.
        if any(isinstance(part, nn.Linear) for part in layer.modules()):
            raise ValueError("That layer= includes a dense layer. Name one whose output is [B, K, H, W], or None.")
        return output

    def _follow(self, result: Tensor, axes: Tensor) -> Tensor:
        order = list(axes.shape)
        upright = result if order == [0, 1, 2, 3] else result.movedim([0, 1, 2, 3], order)
        # A 1x1 map has no layout left to attend to: it already belongs to the dense layers.
        if upright.shape[2:].numel() == 1:
            return result
        self.maps.append(upright)
        self.convolved_to_a_point = False
        # The network must go on from the upright map, or its logits would not depend on it.
        self._newest, self._axes = (result if upright is result else upright.permute(order)), axes
        return self._newest

    def _reads_newest(self, arguments: list[Any]) -> bool:
        groups = (argument if isinstance(argument, list | tuple) else [argument] for argument in arguments)
        return self._newest is not None and any(item is self._newest for group in groups for item in group)


@contextmanager
def tracking_features(actor: nn.Module, layer: str | None) -> Iterator[FeatureTracker]:
    """Run the actor inside this block; the tracker's ``maps`` then hold its feature maps."""
    tracker = FeatureTracker()
    if layer is None:  # The recipe marks the end of a user's CNN, which need not be a convolution.
        layer = next((name for name, part in actor.named_modules() if vars(part).get("gives_feature_map")), None)
    hook = None if layer is None else actor.get_submodule(layer).register_forward_hook(tracker.settle)
    try:
        with tracker:
            yield tracker
    finally:
        if hook is not None:
            hook.remove()
    if layer is not None and not tracker.settled:
        raise ValueError(
            f"The logits do not depend on layer {layer!r}: the actor never calls it. Name the last layer of "
            "the actor's CNN, or leave layer=None to have it found."
        )
    if layer is None and tracker.convolved_to_a_point:
        raise ValueError(
            f"The actor's last convolution turns a map {list(tracker.maps[-1].shape[1:])} into 1x1, which leaves "
            "nothing to attend to. Pass layer= the module whose output the maps should be taken on, both to the "
            f"loss and to the memory. The convolutions are {_convolutions(actor)}."
        )
    if not tracker.maps:
        raise ValueError(
            "Found no convolutional feature map [B, K, H, W] larger than 1x1 in the actor. FMAL needs a CNN; "
            "if it is not built on Conv2d, pass its last module as layer=."
        )


def layer_name(actor: nn.Module, layer: nn.Module | str | None) -> str | None:
    """The layer's name within the actor, which unlike the module itself also fits a copy of the actor."""
    if layer is None:
        return None
    for name, module in actor.named_modules():
        if module is layer or name == layer:
            return name
    raise ValueError(
        f"The logits do not depend on layer {layer!r}: it is not part of the actor. Leave layer=None to have "
        f"it found, or pass one of the actor's modules or its name. Its convolutions are {_convolutions(actor)}."
    )


def _convolutions(actor: nn.Module) -> list[str]:
    return [name for name, module in actor.named_modules() if isinstance(module, nn.Conv2d)]
