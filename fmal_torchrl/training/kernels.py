"""The fastest kernels for an agent that a user's method may look into or change."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import nn

from fmal_torchrl.models.agent import Agent
from fmal_torchrl.models.onednn import is_looked_into
from fmal_torchrl.training.hardware import Hardware


class LentKernels:
    """The CNN is on oneDNN's tensors only in the recipe's own passes, so the method's get ordinary ones."""

    def __init__(self, agent: Agent, hardware: Hardware) -> None:
        self._agent, self._hardware, self._always = agent, hardware, agent.cnn.on_onednn
        self._layers: list[nn.Module] = []
        self._suits = False

    @contextmanager
    def lent(self) -> Iterator[None]:
        cnn = self._agent.cnn
        if not self._always and not is_looked_into(cnn):
            if (layers := list(cnn.modules())) != self._layers:
                self._layers, self._suits = layers, self._hardware.can_use_onednn(self._agent)
            cnn.on_onednn = self._suits
        try:
            yield
        finally:
            self._take_back()

    def lent_to(self, ppo: nn.Module) -> Callable[[], AbstractContextManager[None]]:
        """As ``lent``, but only until ``ppo`` returns. The terms that are added to it come after that."""
        if self._always or self._hardware.compile != "none":
            return nullcontext
        ppo.register_forward_hook(lambda *_: self._take_back())
        return self.lent

    def _take_back(self) -> None:
        self._agent.cnn.on_onednn = self._always
