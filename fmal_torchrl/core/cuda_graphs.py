"""Replaying a function's kernels on a GPU, without the Python around them."""

from collections.abc import Callable

import torch
from torch import Tensor

from fmal_torchrl.core.modules import plain_modes


def as_graph[Result](function: Callable[[Tensor], Result], like: Tensor) -> Callable[[Tensor], Result]:
    """``function`` for inputs shaped as ``like``. It sees weights that change in place, and overwrites its result.

    TensorDict's ``CudaGraphModule`` takes no input from the CPU, and copies every output.
    """
    given, graph = like.clone(), torch.cuda.CUDAGraph()
    with plain_modes(like.device):
        function(given)  # Kernels cannot be loaded while a graph is recorded.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            result = function(given)

    def replay(values: Tensor) -> Result:
        given.copy_(values)
        graph.replay()
        return result

    return replay
