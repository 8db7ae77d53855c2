"""Keeping a step from raising the loss on stored states."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.core.checks import real_number, whole_number
from fmal_torchrl.core.frames import take_rows
from fmal_torchrl.core.modules import flat, flat_gradient
from fmal_torchrl.memory.storage import TaskName
from fmal_torchrl.memory.task_memory import TaskMemory
from fmal_torchrl.objectives.distillation import DistillationLoss
from fmal_torchrl.objectives.projection import projected_gradient


class AGEM:
    """A-GEM (Chaudhry et al., 2019): one constraint, from ``KL(stored || current)`` on all old tasks.

    Args:
        actor: the actor in training.
        memory: the :class:`TaskMemory` to replay from.
        batch_size: the number of stored states behind each constraint.
    """

    margin = 0.0

    def __init__(self, actor: TensorDictModuleBase, memory: TaskMemory, *, batch_size: int = 48) -> None:
        self.memory, self.batch_size = memory, whole_number("batch_size", batch_size)
        self._cloning = DistillationLoss(actor, alpha=1)

    def project(self, current_task: TaskName | None = None) -> bool:
        """Change the actor's ``grad``, after ``backward()`` and before any clipping. Returns whether it had to."""
        if not self.memory.has_task_besides(current_task):
            return False
        parameters = [each for each in self._cloning.parameters() if each.requires_grad]
        with torch.enable_grad():
            losses = (self._cloning(rows)["loss_distill"] for rows in self._batches(current_task))
            constraints = [flat(torch.autograd.grad(loss, parameters, materialize_grads=True)) for loss in losses]
        gradient = flat_gradient(parameters)
        if (projected := projected_gradient(gradient, torch.stack(constraints), self.margin)) is gradient:
            return False
        for parameter, part in zip(parameters, projected.split([each.numel() for each in parameters]), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(part.view(parameter.shape))
        return True

    def _batches(self, current_task: TaskName | None) -> list[TensorDictBase]:
        return [self.memory.sample(self.batch_size, exclude=current_task)]


class GEM(AGEM):
    """GEM (Lopez-Paz and Ranzato, 2017): a constraint for each old task, with a multiplier of at least ``margin``."""

    def __init__(
        self, actor: TensorDictModuleBase, memory: TaskMemory, *, batch_size: int = 64, margin: float = 2.0
    ) -> None:
        super().__init__(actor, memory, batch_size=batch_size)
        self.margin = real_number("margin", margin)

    def _batches(self, current_task: TaskName | None) -> list[TensorDictBase]:
        old = [index for index, task in enumerate(self.memory.tasks) if task != current_task]
        rows = self.memory.sample(self.batch_size * len(old), exclude=current_task)
        return [take_rows(rows, (rows["task"] == index).nonzero()[:, 0]) for index in old]
