"""The recipe's CNNs. Each takes the shape ``(C, H, W)`` of a frame, as a user's does."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fmal_torchrl.core.checks import choice
from fmal_torchrl.core.spaces import Shape
from fmal_torchrl.core.user_code import is_address, load, normalised


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = _conv3x3(channels, channels), _conv3x3(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x.relu()).relu_()).add_(x)


class Symbols(nn.Module):
    """MiniGrid's three channels are numbers of objects, colours and states. This gives each value a channel."""

    COUNTS = (11, 6, 3)

    def __init__(self) -> None:
        super().__init__()
        # A row for each kind of cell. One further value of each number stands for all that are out of range.
        cells = torch.cartesian_prod(*(torch.arange(count + 1) for count in self.COUNTS)).split(1, 1)
        found = [each == torch.arange(count) for each, count in zip(cells, self.COUNTS, strict=True)]
        self.table = torch.cat(found, 1)  # As a buffer, it would be stored and counted with every copy.

    def forward(self, frames: Tensor) -> Tensor:
        row = frames.new_zeros((), dtype=torch.long)
        for numbers, count in zip((255 * frames).round().long().unbind(1), self.COUNTS, strict=True):
            row = row * (count + 1) + numbers.clamp(max=count)
        self.table = self.table.to(frames)
        return self.table.index_select(0, row.flatten()).unflatten(0, row.shape).movedim(-1, 1)


def impala(frame: Shape) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, channels in ((frame[0], 16), (16, 32), (32, 32)):
        layers += [_conv3x3(inputs, channels), nn.MaxPool2d(3, stride=2, padding=1)]
        layers += [Residual(channels), Residual(channels)]
    return nn.Sequential(*layers, nn.ReLU())


def light(frame: Shape) -> nn.Sequential:
    """The IMPALA CNN's parts with a quarter of its arithmetic. It starts with a stride, and ends wider at 4x4."""
    layers: list[nn.Module] = [nn.Conv2d(frame[0], 32, 4, 2, 1), nn.MaxPool2d(3, stride=2, padding=1), nn.ReLU()]
    for channels in (32, 64):
        layers += [_conv3x3(32, channels), nn.MaxPool2d(3, stride=2, padding=1), Residual(channels)]
    return nn.Sequential(*layers, nn.ReLU())


def small(frame: Shape) -> nn.Sequential:
    return _with_relus(nn.Conv2d(frame[0], 16, 4, 4), nn.Conv2d(16, 32, 3, 2, 1), nn.Conv2d(32, 32, 3, 1, 1))


def nature(frame: Shape) -> nn.Sequential:
    """DQN's (Mnih et al., 2015)."""
    return _with_relus(nn.Conv2d(frame[0], 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3))


def minigrid(frame: Shape) -> nn.Sequential:
    return _with_relus(nn.Conv2d(sum(Symbols.COUNTS), 16, 2), nn.Conv2d(16, 32, 2)).insert(0, Symbols())


def _conv3x3(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _with_relus(*layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU(inplace=True))))


@dataclass(frozen=True)
class Network:
    """A CNN, the width of the dense layer after it, and how their weights are drawn."""

    cnn: Callable[[Shape], nn.Module]
    hidden_units: int = 256
    scheme: Callable[..., Tensor] = nn.init.orthogonal_
    gain: float = 2**0.5
    chunk_size: int = 256  # The frames whose activations fit a CPU's cache.


NETWORKS = {
    "impala": Network(impala, scheme=nn.init.xavier_uniform_, gain=1.0),  # As OpenAI's starts.
    "light": Network(light, scheme=nn.init.xavier_uniform_, gain=1.0),
    "small": Network(small, chunk_size=512),
    "nature": Network(nature, 512, chunk_size=512),
    "minigrid": Network(minigrid, 128, chunk_size=512),
}


def network_name(typed: str) -> str:
    """The one spelling of ``network=``."""
    if is_address(typed):
        return normalised(typed)
    return choice("network", typed, NETWORKS, listed=f"Choose from: {', '.join(NETWORKS)}; or write file.py:name.")


def find_network(name: str) -> Network:
    return Network(load(name, "network")) if is_address(name) else NETWORKS[network_name(name)]
