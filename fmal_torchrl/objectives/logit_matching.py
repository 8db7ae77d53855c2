"""The logit-matching loss as a TorchRL loss module."""

from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor

from fmal_torchrl.core.frames import to_device
from fmal_torchrl.core.modules import device_of, require_keys
from fmal_torchrl.objectives.actor import actor_logits
from fmal_torchrl.objectives.attention import at_least_float32
from fmal_torchrl.objectives.masks import masked_like
from fmal_torchrl.objectives.stored_state_loss import StoredStateLoss

DEFAULT_ALPHA = 0.02


class LogitMatchingLoss(StoredStateLoss):
    """The mean squared error between an actor's logits and stored ones: Eq. 8, and DER's term.

    Returns ``loss_logits``, already weighted by ``alpha``. With ``reduction="mean"`` each task in the
    batch has the same weight, whatever its number of states; a batch without ``task`` is one task.

    Args:
        actor_network: an actor with discrete actions.
        alpha: the weight of the loss. Schedule it by assigning to ``loss.alpha``.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
    """

    @dataclass
    class _AcceptedKeys:
        """``stored_logits`` and ``task`` name stored entries; ``logits`` names the actor's output."""

        stored_logits: NestedKey = "logits"
        task: NestedKey = "task"
        logits: NestedKey = "logits"

    default_keys = _AcceptedKeys
    tensor_keys: _AcceptedKeys
    out_keys = ["loss_logits"]  # noqa: RUF012

    def __init__(
        self, actor_network: TensorDictModuleBase, *, alpha: float = DEFAULT_ALPHA, reduction: str | None = "mean"
    ) -> None:
        super().__init__(actor_network, alpha, reduction)

    @property
    def in_keys(self) -> list[NestedKey]:
        return [*self.actor_network.in_keys, self.tensor_keys.stored_logits, self.tensor_keys.task]

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys = self.tensor_keys
        require_keys(tensordict, [keys.stored_logits])
        tensordict = to_device(tensordict, device_of(self.actor_network))
        stored = tensordict.reshape(-1)
        target = stored[keys.stored_logits]
        logits = actor_logits(self.actor_network, stored, keys.logits)
        if logits.shape != target.shape:
            raise ValueError(
                f"The actor's logits have shape {list(logits.shape)} and the stored ones {list(target.shape)}. "
                "Record the memory with an actor that has the same actions."
            )
        error = self._error(at_least_float32(logits), masked_like(target, logits)).reshape(tensordict.shape)
        weights = None
        if self.reduction == "mean" and (task := tensordict.get(keys.task, None)) is not None:
            # Unlike unique(), this has a fixed shape, so it compiles and does not wait for a GPU.
            ordered = (task := task.flatten()).sort().values
            task_size = torch.searchsorted(ordered, task, right=True) - torch.searchsorted(ordered, task)
            weights = 1 / task_size.reshape(error.shape).to(error.dtype)
        loss = self.alpha * self._reduce_loss(error, tensordict, weights=weights)
        return TensorDict({self.out_keys_source[0]: loss})

    def _error(self, logits: Tensor, stored_logits: Tensor) -> Tensor:
        # Masked actions have a logit of minus infinity on both sides.
        return (logits - stored_logits).masked_fill(stored_logits.isneginf(), 0).square().mean(1)
