"""PPO's update on one rollout."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import ClipPPOLoss, LossModule

from fmal_torchrl.config.sections import PPOConfig
from fmal_torchrl.core.frames import take_rows
from fmal_torchrl.methods.combination import Combination
from fmal_torchrl.models.agent import Agent

type Context = Callable[[], AbstractContextManager[None]]

_READ = ("pixels", "action", "action_log_prob", "logits", "state_value", "advantage", "value_target")
# These do not average over chunks.
_UNREPORTED = ("ESS", "max_ratio", "mean_ratio")


class _UnwaitingPPOLoss(ClipPPOLoss):
    """``ClipPPOLoss`` without its two tests of a tensor's value. They wait for a GPU, and one breaks a graph."""

    def __init__(self, *args: Any, clip_value: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._buffers.pop("clip_value", None)
        object.__setattr__(self, "clip_value", clip_value)

    def _get_entropy(self, dist: torch.distributions.Distribution, adv_shape: torch.Size) -> Tensor:
        return dist.entropy().unsqueeze(-1)


def make_ppo_loss(agent: Agent, config: PPOConfig) -> ClipPPOLoss:
    return _UnwaitingPPOLoss(
        agent.actor(),
        agent.critic(),
        functional=False,
        clip_epsilon=config.clip,
        clip_value=config.clip,
        entropy_coeff=config.entropy_coeff,
        loss_critic_type="l2",
        critic_coeff=config.value_coeff / 2,
        normalize_advantage=False,  # Done over the whole minibatch, before it is cut into chunks.
        log_explained_variance=False,
    )


def update(
    ppo: ClipPPOLoss,
    loss: LossModule,
    optimizer: torch.optim.Optimizer,
    rollout: TensorDictBase,
    config: PPOConfig,
    chunk_size: int,
    method: Combination | None = None,
    around_loss: Context = nullcontext,
) -> dict[str, float]:
    """Train on a rollout with ``loss``, which is ``ppo`` or adds terms to it. Returns mean terms."""
    steps = optimise(ppo, loss, optimizer, rollout, config, chunk_size, method, around_loss)
    _require_finite({name: values for name, values in steps.items() if name.startswith(("loss", "grad_"))})
    return {name: values.mean().item() for name, values in steps.items()}


def optimise(
    ppo: ClipPPOLoss,
    loss: LossModule,
    optimizer: torch.optim.Optimizer,
    rollout: TensorDictBase,
    config: PPOConfig,
    chunk_size: int,
    method: Combination | None = None,
    around_loss: Context = nullcontext,
) -> dict[str, Tensor]:
    """Each term at each optimiser step. It reads no value, so a GPU never has to be waited for."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    rollout = rollout.select(*_READ, strict=False).reshape(-1)
    history = defaultdict(list)
    for _ in range(config.epochs):
        for rows in torch.randperm(len(rollout), device=parameters[0].device).tensor_split(config.minibatches):
            optimizer.zero_grad()
            terms = backpropagate(ppo, loss, take_rows(rollout, rows), chunk_size, around_loss)
            if method:
                method.before_step()
            terms["grad_norm"] = torch.nn.utils.clip_grad_norm_(parameters, config.max_grad_norm, foreach=True)
            optimizer.step()
            if method:
                method.after_step()
            for name, value in terms.items():
                history[name].append(value)
    return {name: torch.stack(values) for name, values in history.items()}


def _require_finite(steps: dict[str, Tensor]) -> None:
    """Names the terms that broke first, since after that step they all do."""
    first = {name: int(broken[0, 0]) for name, values in steps.items() if len(broken := (~values.isfinite()).nonzero())}
    if first:
        names = ", ".join(name for name, step in first.items() if step == min(first.values()))
        raise FloatingPointError(
            f"Training diverged: not finite in {names}. No checkpoint holds this update. Try a lower ppo.lr or a "
            "lower weight, in a new out."
        )


def backpropagate(
    ppo: ClipPPOLoss, loss: LossModule, minibatch: TensorDictBase, chunk_size: int, around_loss: Context = nullcontext
) -> dict[str, Tensor]:
    """Accumulate the gradient of ``loss`` on a minibatch, a chunk at a time. Returns its terms."""
    advantage = minibatch["advantage"]
    minibatch = minibatch.copy().set("advantage", (advantage - advantage.mean()) / (advantage.std() + 1e-8))
    totals: dict[str, Tensor] = {}
    for index, chunk in enumerate(minibatch.split(chunk_size)):
        # What `loss` adds to PPO does not depend on the minibatch, so it joins one chunk, at full weight.
        with around_loss():
            terms = (loss if index == 0 else ppo)(chunk).exclude(*_UNREPORTED)
        share = len(chunk) / len(minibatch)
        weighted = {name: value * share if name in ppo.out_keys else value for name, value in terms.items()}
        torch.stack([value for name, value in weighted.items() if name.startswith("loss")]).sum().backward()
        totals |= {name: totals.get(name, 0) + value.detach() for name, value in weighted.items()}
    return totals
