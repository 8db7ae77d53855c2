"""What a merge minimises: a student's error to two teachers, on a new batch at each call."""

import math

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from fmal_torchrl.core.frames import SCALE_KEY, take_rows
from fmal_torchrl.core.modules import device_of, fixed_weights
from fmal_torchrl.fitting.collages import OldStates, collages_of
from fmal_torchrl.fitting.hidden_units import HiddenMatching, with_hidden_units
from fmal_torchrl.objectives.actor import actor_logits, find_logits_key
from fmal_torchrl.objectives.attention import at_least_float32
from fmal_torchrl.objectives.distillation import DistillationLoss

_OLD_COLLAGE_SHARE = 0.75
_TYPICAL_STATES = 256


class MergeLoss:
    """The ``learner`` teaches on the ``new`` states, and ``previous``, which the student starts as, on the ``old``."""

    def __init__(
        self,
        student: TensorDictModuleBase,
        learner: TensorDictModuleBase,
        new: TensorDictBase,
        previous: TensorDictModuleBase | None,
        old: OldStates,
        batch_size: int,
        hidden_weight: float,
    ) -> None:
        self._student, self._learner, self._previous, self._new, self._old = student, learner, previous, new, old
        self._batch_size, self._hidden_weight = batch_size, hidden_weight
        self._own = math.ceil(batch_size / min(old.tasks + 1, 3))
        self._collages = 0 if previous is None else int(_OLD_COLLAGE_SHARE * (batch_size - self._own))
        self._divergence = DistillationLoss(student, alpha=1)
        stored = old.plain(_TYPICAL_STATES)
        self.actions = stored["logits"].shape[-1]
        held = self._labelled(student, stored)[1]
        self._to_previous = HiddenMatching(held)
        self._to_learner = HiddenMatching(self._labelled(learner, self._draw_new(_TYPICAL_STATES))[1], held.shape[1])
        self.own_parameters = list(self._to_learner.parameters())

    def __call__(self) -> Tensor:
        taught = [(self._to_learner, *self._labelled(self._learner, self._draw_new(self._own)))]
        if self._previous is not None and self._collages:
            taught.append((self._to_previous, *self._labelled(self._previous, self._old.collages(self._collages))))
        parts = [states for _, states, _ in taught]
        # The stored logits are those of each task's own learner, and so carry no error of earlier merges.
        parts.append(self._old.plain(self._batch_size - self._own - self._collages))
        batch = TensorDict.cat([part.select(*parts[0].keys(True, True)) for part in parts])
        terms, units = with_hidden_units(self._student, self.actions, len(batch), lambda: self._divergence(batch))
        pairs = zip(taught, units.split([len(part) for part in parts]), strict=False)
        distances = torch.cat([distance(own, target) for (distance, _, target), own in pairs])
        return terms["loss_distill"] + self._hidden_weight * distances.sum() / len(batch)

    def _draw_new(self, count: int) -> TensorDictBase:
        """Half are collages, without which the student fits the played levels far better than unseen ones."""
        states, half = take_rows(self._new, torch.randint(len(self._new), (count,))), count // 2
        collages_of(states[:half], take_rows(self._new, torch.randint(len(self._new), (half,))))
        return states

    def _labelled(self, teacher: TensorDictModuleBase, states: TensorDictBase) -> tuple[TensorDictBase, Tensor]:
        """The teacher's inputs among ``states`` with its logits, and its hidden units."""
        inputs, key = states.select(*teacher.in_keys, SCALE_KEY, strict=False), find_logits_key(teacher)
        with fixed_weights(device_of(teacher)):
            logits, units = with_hidden_units(
                teacher, self.actions, len(inputs), lambda: actor_logits(teacher, inputs, key)
            )
        return inputs.set("logits", at_least_float32(logits).cpu()), units
