"""rl_games' PPO. Its compiled default is slower on a CPU."""

from typing import Any

import work
from rl_games.algos_torch import model_builder
from rl_games.algos_torch.network_builder import NetworkBuilder
from rl_games.torch_runner import Runner
from torch import nn

args = work.arguments()
settings = work.WORKS[args.work]


class Network(NetworkBuilder.BaseNetwork):
    def __init__(self, actions: int) -> None:
        super().__init__()
        self.trunk = work.Trunk(args)
        self.policy, self.value = nn.Linear(settings.hidden_units, actions), nn.Linear(settings.hidden_units, 1)

    def forward(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        hidden = self.trunk(batch["obs"])
        return self.policy(hidden), self.value(hidden), None


class Builder(NetworkBuilder):
    def load(self, params: dict[str, Any]) -> None:
        pass

    def build(self, name: str, actions_num: int, **_: Any) -> Network:
        return Network(actions_num)


model_builder.register_network("trunk", Builder)
config = {
    **{"name": "peer", "device": "cpu", "torch_compile": False, "reward_shaper": {}},
    **{"env_name": "envpool", "env_config": {"env_name": settings.game, "env_type": "gymnasium"}},
    **{"num_actors": settings.num_envs, "horizon_length": settings.rollout_steps},
    **{"minibatch_size": settings.minibatch, "mini_epochs": settings.epochs},
    "max_epochs": args.total_timesteps // (settings.num_envs * settings.rollout_steps),
    **{"gamma": 0.999, "tau": 0.95, "e_clip": 0.2, "clip_value": True, "entropy_coef": 0.01, "critic_coef": 0.5},
    **{"learning_rate": 5e-4, "lr_schedule": None, "grad_norm": 0.5, "truncate_grads": True},
    **{"normalize_advantage": True, "normalize_input": False},
}
names = {"algo": "a2c_discrete", "model": "discrete_a2c", "network": "trunk"}
runner = Runner()
runner.load({"params": {key: {"name": name} for key, name in names.items()} | {"config": config}})
runner.run({"train": True})
work.report(args)
