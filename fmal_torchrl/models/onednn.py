"""Running any CNN on oneDNN's own tensors, whose pooling is several times as fast as torch's on a CPU.

Hooks, second derivatives, ``torch.func``, ``torch.compile`` and most other operators cannot use those tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode


def run_on_onednn(network: Callable[[Tensor], Tensor], frames: Tensor) -> Tensor:
    frames = frames.to_mkldnn()
    with _Convolving():
        features = network(frames)
    return features.to_dense()


def has_inner_hooks(network: nn.Module) -> bool:
    return any(
        part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks
        for part in network.modules()
        if part is not network
    )


class PoolSpotter(TorchFunctionMode):
    """Notes whether a network pools. One that does not is faster on torch's tensors."""

    pools = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.pools |= "max_pool2d" in func.__name__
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
