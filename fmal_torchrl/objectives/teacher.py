"""Distillation from a frozen network, on whatever states it is given."""

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.objectives.actor import actor_logits, find_logits_key
from fmal_torchrl.objectives.attention import at_least_float32
from fmal_torchrl.objectives.distillation import policy_divergence
from fmal_torchrl.objectives.weighted_loss import WeightedLoss

DEFAULT_ALPHA = 0.003


class TeacherLoss(WeightedLoss):
    """``loss_teacher = alpha * mean KL(teacher || actor)`` on a batch of states.

    With a copy of the actor from the end of the last task, this is LwF (Li and Hoiem, 2016).

    Args:
        actor_network: the actor in training.
        teacher: an actor with the same inputs and actions. It is not among the loss's parameters or in its state.
        alpha: the weight of the loss. Schedule it by assigning to ``loss.alpha``.
    """

    out_keys = ["loss_teacher"]  # noqa: RUF012
    teacher: TensorDictModuleBase

    def __init__(
        self, actor_network: TensorDictModuleBase, teacher: TensorDictModuleBase, *, alpha: float = DEFAULT_ALPHA
    ) -> None:
        if not set(teacher.parameters()).isdisjoint(actor_network.parameters()):
            raise ValueError("The teacher shares weights with the actor, and so would follow it. Pass a deep copy.")
        super().__init__(actor_network, alpha)
        self._logits_keys = find_logits_key(actor_network), find_logits_key(teacher)
        object.__setattr__(self, "teacher", teacher)

    @property
    def in_keys(self) -> list[NestedKey]:
        return self.actor_network.in_keys

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        states, (own_key, teachers_key) = tensordict.reshape(-1), self._logits_keys
        with torch.no_grad():
            target = at_least_float32(actor_logits(self.teacher, states, teachers_key))
        logits = at_least_float32(actor_logits(self.actor_network, states, own_key))
        return TensorDict(loss_teacher=self.alpha * policy_divergence(logits, target).mean())
