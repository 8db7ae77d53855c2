"""Finding the CNN's output inside any actor, without changing the actor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# These rearrange a feature map on its way to the dense layers; they do not make a new one.
_REARRANGING = {"permute", "transpose", "movedim", "moveaxis", "swapaxes", "swapdims", "view", "reshape"}


class FeatureTracker(TorchFunctionMode):
    """Follows the newest convolution's output through activations, additions and pooling.

    Module hooks would miss the steps that a network writes as functions, such as ``F.relu(x + y)``.
    """

    def __init__(self) -> None:
        super().__init__()
        self.features: Tensor | None = None
        self.settled = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.settled or not isinstance(result, Tensor) or result.ndim != 4:
            return result
        if func is torch.conv2d and not result.requires_grad:
            result = result.requires_grad_().clone()  # A frozen CNN still has attention maps.
        continues = func is torch.conv2d or (func.__name__ not in _REARRANGING and self._is_input(args, kwargs))
        # A 1x1 map has no layout left to attend to: it already belongs to the dense layers.
        if continues and result.shape[2:].numel() > 1:
            self.features = result
        return result

    def settle(self, layer: nn.Module, inputs: Any, output: Any) -> Any:
        """A forward hook that makes ``layer`` the end of the CNN."""
        self.settled = True
        if isinstance(output, Tensor) and output.ndim == 4:
            self.features = output
            return output.clone()  # An in-place activation may follow.
        return output

    def _is_input(self, args: Sequence[Any], kwargs: dict[str, Any] | None) -> bool:
        for argument in (*args, *(kwargs or {}).values()):
            group = argument if isinstance(argument, list | tuple) else [argument]
            if self.features is not None and any(item is self.features for item in group):
                return True
        return False


@contextmanager
def tracking_features(actor: nn.Module, layer: str | None) -> Iterator[FeatureTracker]:
    """Run the actor inside this block; the tracker's ``features`` are then ``[B, K, H, W]``."""
    tracker = FeatureTracker()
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
    if tracker.features is None:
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
    convolutions = [name for name, module in actor.named_modules() if isinstance(module, nn.Conv2d)]
    raise ValueError(
        f"The logits do not depend on layer {layer!r}: it is not part of the actor. Leave layer=None to have "
        f"it found, or pass one of the actor's modules or its name. Its convolutions are {convolutions}."
    )
