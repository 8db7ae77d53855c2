"""Any task as a batched TorchRL environment."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from fmal_torchrl.core.checks import whole_number
from fmal_torchrl.core.frames import to_device
from fmal_torchrl.core.spaces import Spaces
from fmal_torchrl.envs.engine import Array
from fmal_torchrl.envs.game_batch import GameBatch
from fmal_torchrl.envs.tasks import Task


class GameEnv(EnvBase):
    """A batch of one task's games, with uint8 ``pixels`` ``[N, C, H, W]`` and integer actions.

    Args:
        spaces: those of the policy, if they are not the game's own.
        training: for Atari, clip the rewards and end an episode with each life.

    Attributes:
        scores: the raw scores of the latest whole games.
    """

    batch_locked = True
    can_skip_games = True  # It honours a "_step" mask.

    def __init__(
        self,
        task: Task,
        num_envs: int,
        seed: int,
        engine: str | None = None,
        device: torch.device | str = "cpu",
        spaces: Spaces | None = None,
        training: bool = False,
    ) -> None:
        num_envs = whole_number("num_envs", num_envs)
        super().__init__(device=device, batch_size=[num_envs])
        self.task, self.games = task, GameBatch(task, num_envs, engine, spaces, training)
        self._set_seed(seed)
        self.spaces, self.scores = self.games.spaces, self.games.scores
        seen = {"pixels": Bounded(0, 255, (num_envs, *self.spaces.frame), dtype=torch.uint8)}
        seen |= {"level": Unbounded((num_envs,), dtype=torch.int64)} if task.has_levels else {}
        self.observation_spec = Composite(seen, shape=[num_envs])
        self.action_spec = Categorical(self.spaces.actions, (num_envs,))
        self.reward_spec = Unbounded((num_envs, 1))
        ends = ("done", "terminated") if task.has_levels else ("done", "terminated", "truncated")
        self.done_spec = Composite(
            {key: Categorical(2, (num_envs, 1), dtype=torch.bool) for key in ends}, shape=[num_envs]
        )

    def _set_seed(self, seed: int | None) -> None:
        self.games.open(whole_number("seed", seed, low=0))
        self.is_closed = False

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        self.games.reset(self._selected(tensordict, "_reset"))
        self.is_closed = False
        return self._output(*np.zeros((2, *self.batch_size), bool))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = tensordict.get("action").cpu().numpy()
        reward, truncated = self.games.step(self._selected(tensordict, "_step"), actions)
        return self._output(self.games.ended.copy(), truncated, reward=torch.from_numpy(reward).unsqueeze(1))

    def close(self, *, raise_if_closed: bool = False) -> None:
        if hasattr(self, "games"):
            self.games.close()
        self.is_closed = True

    def _selected(self, tensordict: TensorDictBase | None, key: str) -> Array:
        mask = None if tensordict is None else tensordict.get(key, None)
        return np.arange(self.batch_size[0]) if mask is None else np.flatnonzero(mask.cpu().numpy())

    def _output(self, ended: Array, truncated: Array, **entries: torch.Tensor) -> TensorDictBase:
        entries |= {"pixels": torch.from_numpy(self.games.frames), **self.ends(ended, truncated)}
        if self.task.has_levels:
            entries["level"] = torch.from_numpy(self.games.levels)
        return to_device(TensorDict(entries, self.batch_size), self.device)

    def ends(self, ended: Array, truncated: Array) -> dict[str, torch.Tensor]:
        """TorchRL's entries for the ends of episodes."""
        done, cut = torch.from_numpy(ended[..., None]), torch.from_numpy(truncated[..., None])
        if self.task.has_levels:
            return {"done": done, "terminated": done.clone()}
        return {"done": done, "truncated": cut, "terminated": done & ~cut}
