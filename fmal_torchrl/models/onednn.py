"""Running a CNN on oneDNN's own tensors, whose pooling is several times as fast as torch's on a CPU.

Hooks, second derivatives, ``torch.func``, ``torch.compile`` and most other operators cannot use those tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

from fmal_torchrl.core.modules import copy_of
from fmal_torchrl.core.seeding import private_random_stream
from fmal_torchrl.core.spaces import Shape

# Others are missing there, or worse: PReLU has wrong gradients, and writes beyond its memory.
_SOUND = {"conv2d", "max_pool2d", "relu", "relu_", "add", "add_"}


def run_on_onednn(network: Callable[[Tensor], Tensor], frames: Tensor) -> Tensor:
    frames = frames.to_mkldnn()
    with _Convolving():
        features = network(frames)
    return features.to_dense()


def is_looked_into(network: nn.Module) -> bool:
    """Whether an inner layer has a hook or a replaced ``forward``."""
    return any(
        any((part._forward_hooks, part._forward_pre_hooks, part._backward_hooks, part._backward_pre_hooks))
        or "forward" in vars(part)
        for part in network.modules()
        if part is not network
    )


def gains_from_onednn(cnn: nn.Sequential, frame: Shape) -> bool:
    """Whether ``cnn`` pools, uses only sound operators, and gives the same features and gradients there."""
    if is_looked_into(cnn):
        return False
    with private_random_stream(0), torch.enable_grad():
        twin, frames = copy_of(nn.Sequential(*cnn)).requires_grad_(), torch.rand(2, *frame)
        return all(_agrees(twin.train(mode), frames) for mode in (False, True))


def _agrees(cnn: nn.Module, frames: Tensor) -> bool:
    def with_gradients(features: Tensor) -> tuple[Tensor, ...]:
        return features, *torch.autograd.grad(features.square().sum(), [*cnn.parameters()], materialize_grads=True)

    ordinary = frames.clone()
    with _Operators() as used:
        features = cnn(ordinary)
    if not {"conv2d", "max_pool2d"} <= used.names <= _SOUND:
        return False
    try:
        pairs = zip(with_gradients(run_on_onednn(cnn, frames)), with_gradients(features), strict=True)
    except RuntimeError, TypeError:
        return False
    kept = (value for part in cnn.modules() for value in vars(part).values() if isinstance(value, Tensor))
    if any(value.is_mkldnn for value in kept):  # Whoever reads it later could not use it.
        return False
    return all((found - expected).norm() <= 0.01 * expected.norm() for found, expected in pairs)


class _Operators(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.names.add(func.__name__)
        return func(*args, **kwargs or {})


class _Convolving(TorchFunctionMode):
    """``conv2d`` refuses bf16 in oneDNN's layout."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (_convolve if func is torch.conv2d else func)(*args, **kwargs or {})


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if isinstance(padding, str):
        reaches = (gap * (size - 1) // 2 for gap, size in zip(_pair(dilation), weight.shape[2:], strict=True))
        padding = [*reaches] if padding == "same" else 0
    weight, bias = weight.to(input.dtype).contiguous(), None if bias is None else bias.to(input.dtype)
    return torch.mkldnn_convolution(input, weight, bias, _pair(padding), _pair(stride), _pair(dilation), groups)
