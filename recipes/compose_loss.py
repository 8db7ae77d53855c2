"""A plain TorchRL PPO loop over Procgen games. The lines marked FMAL are all that the method adds.

python recipes/compose_loss.py [--games GAME ...] [--steps-per-task N]
"""

import argparse

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, ToTensorImage, TransformedEnv
from torchrl.modules import MLP, ActorValueOperator, ConvNet, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from fmal_torchrl import FeatureAttentionLoss, FMALLoss, TaskMemory, adapt_policy, episode_returns  # FMAL
from fmal_torchrl.envs import ScaleReward, make_procgen

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--games", nargs="+", default=["starpilot", "coinrun"])
parser.add_argument("--steps-per-task", type=float, default=200e3)
parser.add_argument("--num-envs", type=int, default=64)
parser.add_argument("--adapt-steps", type=int, default=2000)
args = parser.parse_args()
torch.manual_seed(0)


def make_env(game: str, seed: int) -> EnvBase:
    return TransformedEnv(
        make_procgen(game, num_envs=args.num_envs, num_levels=5, seed=seed), ToTensorImage(shape_tolerant=True)
    )


cnn = ConvNet(
    3, num_cells=[16, 32, 32], kernel_sizes=[4, 3, 3], strides=[4, 2, 1], paddings=[0, 1, 1], activation_class=nn.ReLU
)
trunk = nn.Sequential(cnn, MLP(2048, 256, depth=0, activation_class=nn.ReLU, activate_last_layer=True))
policy_output, value_output = nn.Linear(256, 15), nn.Linear(256, 1)
model = ActorValueOperator(
    TensorDictModule(trunk, ["pixels"], ["hidden"]),
    ProbabilisticActor(
        TensorDictModule(policy_output, ["hidden"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    ),
    ValueOperator(value_output, in_keys=["hidden"]),
)
actor = model.get_policy_operator()
advantage = GAE(gamma=0.99, lmbda=0.95, value_network=model.get_value_operator(), deactivate_vmap=True)
loss = ClipPPOLoss(actor, model.get_value_head(), loss_critic_type="l2", critic_coeff=0.25, normalize_advantage=True)
memory = TaskMemory(per_task=2048)  # FMAL
loss = FMALLoss(loss, FeatureAttentionLoss(actor), memory)  # FMAL

for game in args.games:
    loss.current_task = game  # FMAL
    # A policy inherited from another game may never explore this one: see docs/method.md.
    nn.init.orthogonal_(policy_output.weight, 0.01)
    nn.init.zeros_(policy_output.bias)
    value_output.reset_parameters()
    optimizer = torch.optim.Adam(loss.parameters(), lr=5e-4, eps=1e-5)
    env = make_env(game, seed=0).append_transform(ScaleReward(gamma=0.99))
    rollout_size = 64 * args.num_envs
    total_frames = -(-int(args.steps_per_task) // rollout_size) * rollout_size
    collector = Collector(
        env, actor, frames_per_batch=rollout_size, total_frames=total_frames, auto_register_policy_transforms=False
    )
    for rollout in collector:
        with torch.no_grad():
            samples = advantage(rollout).exclude("next").reshape(-1)
        for _ in range(2):
            for rows in torch.randperm(len(samples)).split(256):
                terms = loss(samples[rows])
                optimizer.zero_grad()
                sum(value for name, value in terms.items() if name.startswith("loss")).backward()
                nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
    memory.record(actor, env, game)  # FMAL
    env.close()
    print(
        f"trained {game}:", {name: round(value.item(), 4) for name, value in terms.items() if name.startswith("loss")}
    )

adapted = adapt_policy(actor, memory, steps=args.adapt_steps)  # FMAL

for game in args.games:
    env = make_env(game, seed=1)
    before, after = (episode_returns(policy, env, args.num_envs).mean() for policy in (actor, adapted))
    print(f"{game}: return {before:.1f} before adaptation, {after:.1f} after")
    env.close()
