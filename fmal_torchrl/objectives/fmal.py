"""Equation 7: an RL loss plus the FAM loss."""

from typing import Any, Protocol

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torchrl.objectives import LossModule

from fmal_torchrl.core.checks import whole_number
from fmal_torchrl.objectives.composed import ComposedLoss
from fmal_torchrl.objectives.map_loss import MapLoss
from fmal_torchrl.objectives.replay import replay
from fmal_torchrl.objectives.stored_state_loss import StoredStateLoss


class Memory(Protocol):
    """What the loss needs of a :class:`TaskMemory`."""

    def has_task_besides(self, task: str | int | None) -> bool: ...

    def require_layer(self, layer: str | None) -> None: ...

    def sample(self, batch_size: int, *, exclude: str | int | None, generator: torch.Generator | None) -> Any: ...


class FMALLoss(ComposedLoss):
    """Adds the FAM loss on states replayed from a memory to an RL loss (Eq. 7).

    Call it as you would call ``rl_loss``. It returns that loss's entries plus ``loss_fam`` and
    ``fam_distance``, which are zero while the memory holds no other task than ``current_task``.

    Args:
        rl_loss: a ``ClipPPOLoss``, or any other loss that trains the same actor.
        fam_loss: the :class:`FeatureAttentionLoss` of that actor. For an ablation or a baseline, a
            :class:`FeatureMatchingLoss`, :class:`DistillationLoss` or :class:`LogitMatchingLoss`.
        memory: the :class:`TaskMemory` to replay from. It is not part of ``state_dict()``.
        batch_size: the number of states replayed at each call.
        reduction: if given, replaces the reduction of both losses.

    Attributes:
        current_task: the task in training. Set it so that a revisited task is not held to its own maps.
    """

    def __init__(
        self,
        rl_loss: LossModule,
        fam_loss: StoredStateLoss,
        memory: Memory,
        *,
        batch_size: int = 64,
        reduction: str | None = None,
    ) -> None:
        if not isinstance(rl_loss, LossModule) or not isinstance(fam_loss, StoredStateLoss):
            raise TypeError("Build it as FMALLoss(ppo_loss, FeatureAttentionLoss(actor), memory).")
        if set(fam_loss.parameters()).isdisjoint(rl_loss.parameters()):
            raise ValueError(
                "The two losses share no parameter, so the FAM loss would not hold the actor in training. "
                "Give both the same actor."
            )
        super().__init__(rl_loss)
        self.fam_loss = fam_loss
        self.memory = memory
        self.batch_size = batch_size
        self.current_task: str | int | None = getattr(rl_loss, "current_task", None)
        if reduction is not None:
            self.reduction = reduction

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        terms = self.rl_loss(tensordict)
        alpha = self.fam_loss.alpha
        if not self.memory.has_task_besides(self.current_task):
            return self._joined(terms, {key: alpha.new_zeros(()) for key in self.fam_loss.out_keys})
        return self._joined(terms, self.fam_loss(replay(self, self.batch_size, alpha.device)))

    def sample(self, generator: torch.Generator | None = None) -> TensorDictBase:
        """The stored states for one call."""
        if isinstance(self.fam_loss, MapLoss):
            self.memory.require_layer(self.fam_loss.layer)
        return self.memory.sample(self.batch_size, exclude=self.current_task, generator=generator)

    def set_keys(self, **kwargs: NestedKey | None) -> None:
        """Rename entries. A name that both losses know, such as ``action``, means the RL loss's."""
        known_to_rl = self.rl_loss.tensor_keys.__dataclass_fields__
        known_to_fam = self.fam_loss.tensor_keys.__dataclass_fields__
        for name, key in kwargs.items():
            part = self.fam_loss if name in known_to_fam and name not in known_to_rl else self.rl_loss
            part.set_keys(**{name: key})

    def __setattr__(self, name: str, value: Any) -> None:
        # An inner composed loss has these too. It shares the task in training, and keeps the rest as its own.
        if name in ("memory", "batch_size", "current_task", "fam_loss"):
            LossModule.__setattr__(self, name, whole_number(name, value) if name == "batch_size" else value)
            if name != "current_task":
                return
        super().__setattr__(name, value)
