"""The fastest kernels for an agent that a user's method may look into or change."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from fmal_torchrl.models.agent import Agent
from fmal_torchrl.training.hardware import Hardware


class LentKernels:
    """The CNN is on oneDNN's tensors only in the recipe's own passes, so the method's get ordinary ones."""

    def __init__(self, agent: Agent, hardware: Hardware) -> None:
        self._agent, self._hardware, self._always = agent, hardware, agent.cnn.on_onednn
        self._layers: list[nn.Module] = []
        self._suits = False

    @contextmanager
    def lent(self) -> Iterator[None]:
        self._lend()
        try:
            yield
        finally:
            self._take_back()

    def lend_to(self, loss: nn.Module) -> None:
        if not self._always and self._hardware.compile == "none":
            loss.register_forward_pre_hook(lambda *_: self._lend())
            loss.register_forward_hook(lambda *_: self._take_back(), always_call=True)

    def _lend(self) -> None:
        if not self._always and (layers := list(self._agent.cnn.modules())) != self._layers:
            self._layers, self._suits = layers, self._hardware.can_use_onednn(self._agent)
        self._agent.cnn.on_onednn = self._always or self._suits

    def _take_back(self) -> None:
        self._agent.cnn.on_onednn = self._always
