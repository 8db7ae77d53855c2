"""PPO on one task."""

import copy
import sys
from collections.abc import Generator, Mapping
from contextlib import closing, nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase
from torch.nn.modules.batchnorm import _BatchNorm
from torchrl.objectives import LossModule

from fmal_torchrl.config.sections import PPOConfig
from fmal_torchrl.envs.game_env import GameEnv
from fmal_torchrl.envs.transforms import ScaleReward
from fmal_torchrl.methods.combination import Combination, WithMinibatchTerms
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.objectives.composed import AddedLoss
from fmal_torchrl.objectives.fmal import FMALLoss
from fmal_torchrl.training.hardware import Hardware
from fmal_torchrl.training.kernels import LentKernels
from fmal_torchrl.training.optimizer import AgentOptimizer
from fmal_torchrl.training.ppo import make_ppo_loss, update
from fmal_torchrl.training.rollouts import collect_rollouts


class Learner:
    """The loss, optimiser and reward scale of one task, which start anew with the next."""

    def __init__(self, agent: Agent, method: Combination, task: str, config: PPOConfig, hardware: Hardware) -> None:
        self._agent, self._method, self._config = agent, method, config
        ppo = make_ppo_loss(agent, config)
        loss = method.loss(ppo, task)
        self._parameters = method.trained_parameters(loss)
        for parameter in self._parameters:
            parameter.data = parameter.data.to(hardware.device)
        self._optimizer = AgentOptimizer(agent, config, self._parameters)
        self._scale = ScaleReward(config.reward_gamma)
        has_batch_statistics = any(isinstance(part, _BatchNorm) for part in agent.modules())
        can_chunk = _only_adds_to(ppo, loss) and not has_batch_statistics
        self._chunk_size = hardware.chunk_size(agent.network) if can_chunk else sys.maxsize
        self._ppo, self._loss = hardware.compiled(ppo, loss)
        self._kernels = LentKernels(agent, hardware)
        begins_with_ppo = _only_adds_to(ppo, loss, WithMinibatchTerms)
        self._around_loss = self._kernels.lent_to(ppo) if begins_with_ppo else nullcontext

    def updates(self, env: GameEnv, numbers: range) -> Generator[tuple[TensorDictBase, dict[str, float]]]:
        """Collects and learns from these rollouts of the task. Yields each with its metrics, and closes ``env``."""
        config = self._config
        with closing(collect_rollouts(self._agent, env, self._scale, config, len(numbers))) as rollouts:
            for number in numbers:
                with self._kernels.lent():
                    rollout, scores = next(rollouts)
                self._optimizer.anneal(number * config.rollout_size)
                terms = update(
                    self._ppo,
                    self._loss,
                    self._optimizer,
                    rollout,
                    config,
                    self._chunk_size,
                    self._method,
                    self._around_loss,
                )
                yield rollout, terms | ({"episode_return": scores.mean().item()} if len(scores) else {})

    def state_dict(self) -> dict[str, Any]:
        state = {"optimizer": self._optimizer.state_dict(), "reward_moments": self._scale.moments}
        return copy.deepcopy(state | {"parameters": [parameter.detach() for parameter in self._parameters]})

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self._scale.moments.copy_(state["reward_moments"])
        for parameter, saved in zip(self._parameters, state.get("parameters", ()), strict=False):
            parameter.copy_(saved)


def _only_adds_to(ppo: LossModule, loss: LossModule, *also: type) -> bool:
    """Any other loss may read the minibatch, and so must get it whole, or may differentiate PPO's terms twice."""
    return loss is ppo or (type(loss) in (AddedLoss, FMALLoss, *also) and _only_adds_to(ppo, loss.rl_loss, *also))
