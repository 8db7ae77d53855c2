"""Equation 7: an RL loss plus the FAM loss."""

import copy
from typing import TYPE_CHECKING, Any

from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictParams, dispatch
from torchrl.objectives import LossModule

from fmal_torchrl.checks import whole_number
from fmal_torchrl.objectives.feature_attention import FeatureAttentionLoss

if TYPE_CHECKING:
    from fmal_torchrl.memory.task_memory import TaskMemory, TaskName


class FMALLoss(LossModule):
    """Adds the FAM loss on states replayed from a memory to an RL loss (Eq. 7).

    Call it as you would call ``rl_loss``. It returns that loss's entries plus ``loss_fam`` and
    ``fam_distance``, which are zero while the memory holds no other task than ``current_task``.

    Args:
        rl_loss: a ``ClipPPOLoss``, or any other loss that trains the same actor.
        fam_loss: the :class:`FeatureAttentionLoss` of that actor.
        memory: the :class:`TaskMemory` to replay from. It is not part of ``state_dict()``.
        batch_size: the number of states replayed at each call.
        reduction: if given, replaces the reduction of both losses.

    Attributes:
        current_task: the task in training. Set it so that a revisited task is not held to its own maps.
    """

    def __init__(
        self,
        rl_loss: LossModule,
        fam_loss: FeatureAttentionLoss,
        memory: "TaskMemory",
        *,
        batch_size: int = 64,
        reduction: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(rl_loss, LossModule) or not isinstance(fam_loss, FeatureAttentionLoss):
            raise TypeError("Build it as FMALLoss(ppo_loss, FeatureAttentionLoss(actor), memory).")
        if set(fam_loss.parameters()).isdisjoint(rl_loss.parameters()):
            raise ValueError(
                "The two losses share no parameter, so the FAM loss would not hold the actor in training. "
                "Give both the same actor."
            )
        self.memory = memory
        self.batch_size = whole_number("batch_size", batch_size)
        self.current_task: TaskName | None = None
        self.rl_loss = rl_loss
        self.fam_loss = fam_loss
        if reduction is not None:
            self.reduction = reduction

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        terms = self.rl_loss(tensordict)
        if all(task == self.current_task for task in self.memory.tasks):
            return terms.update({key: self.alpha.new_zeros(()) for key in self.fam_loss.out_keys})
        self.memory.require_layer(self.fam_loss.layer)
        return terms.update(self.fam_loss(self.memory.sample(self.batch_size, exclude=self.current_task)))

    def set_keys(self, **kwargs: NestedKey | None) -> None:
        """Rename entries. A name that both losses know, such as ``action``, means the RL loss's."""
        known_to_rl = self.rl_loss._AcceptedKeys.__dataclass_fields__
        known_to_fam = self.fam_loss._AcceptedKeys.__dataclass_fields__
        for name, key in kwargs.items():
            part = self.fam_loss if name in known_to_fam and name not in known_to_rl else self.rl_loss
            part.set_keys(**{name: key})

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> "FMALLoss":
        self.rl_loss.make_value_estimator(value_type, **hyperparams)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        # Without this, scheduling `loss.entropy_coeff = 0` would set an attribute that nothing reads.
        owners = [self.rl_loss] if name == "loss_mask_key" else self._parts_with(name)
        for part in reversed(owners):
            setattr(part, name, value)
        if not owners:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        owners = self._parts_with(name)
        return getattr(owners[0], name) if owners else super().__getattr__(name)

    def _parts_with(self, name: str) -> list[LossModule]:
        """The inner losses that have a public setting of this name."""
        if name.startswith("_") or name == "training":
            return []
        if name == "alpha":  # Some RL losses have an alpha of their own.
            return [self.fam_loss]
        parts = self.__dict__.get("_modules", {}).values()
        return [part for part in parts if any(name in held for held in (vars(part), part._buffers, part._modules))]

    def __deepcopy__(self, memo: dict[int, Any]) -> "FMALLoss":
        # TensorDictParams ignores the memo when copied, which would give a functional loss parameters that
        # its networks, and the FAM loss, no longer share.
        for module in self.modules():
            if isinstance(module, TensorDictParams):
                leaves = {key: copy.deepcopy(leaf, memo) for key, leaf in module.items(True, True)}
                memo[id(module)] = TensorDictParams(TensorDict(leaves, module.batch_size), no_convert=True)
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        duplicate.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return duplicate

    @property
    def functional(self) -> bool:
        return self.rl_loss.functional

    @property
    def tensor_keys(self) -> Any:
        return self.rl_loss.tensor_keys

    @property
    def loss_mask_key(self) -> NestedKey | None:
        return self.rl_loss.loss_mask_key

    @property
    def value_estimator(self) -> Any:
        return self.rl_loss.value_estimator

    @property
    def in_keys(self) -> list[NestedKey]:
        return self.rl_loss.in_keys

    @property
    def out_keys(self) -> list[NestedKey]:
        return [*self.rl_loss.out_keys, *self.fam_loss.out_keys]
