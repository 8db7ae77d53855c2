"""The presets: what each is for, and how it differs from the defaults of :class:`RunConfig`."""

from typing import Any

from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.core.checks import choice
from fmal_torchrl.core.options import from_dict

DEFAULT_PRESET = "demo"

_ATARI_GAMES = ("SpaceInvaders", "Krull", "BeamRider", "Hero", "StarGunner", "MsPacman")
_MINIGRID_GAMES = ("DoorKey-5x5", "Empty-Random-5x5", "Unlock")
_SHORT_MERGES = {"states": 4096, "steps": 1500}  # Five levels have few states.
_SMALL = {
    "tasks": ["bigfish", "starpilot", "dodgeball"],
    "network": "small",
    "num_levels": 5,
    "steps_per_task": 245_760,
    "ppo": {"rollout_steps": 64, "epochs": 2, "minibatches": 16, "gamma": 0.99, "lr": 1e-3},
    "memory": {"budget": 250_000, "episodes": 128, "batch_size": 32, "frame_bytes": 384, "selection": "coverage"},
    # The budget holds a hundred of these unrolls, but only two dozen of the usual length.
    "clear": {"unroll": 4, "replay_ratio": 0.25},
    "consolidate": _SHORT_MERGES,
    "eval": {"every": 0},
}
_FAST = {
    "network": "light",
    "steps_per_task": 2_000_000,
    "ppo": {"rollout_steps": 64, "epochs": 1, "gamma": 0.99, "gae_lambda": 0.9, "lr": 1e-3, "muon_lr": 2e-3},
}
_BENCH = _FAST | {
    "tasks": ["starpilot", "fruitbot", "coinrun", "jumper"],
    "steps_per_task": 750_000,
    "memory": {"budget": 8_000_000, "episodes": 256, "frame_bytes": 2000},
    "eval": {"episodes": 512, "every": 0, "in_full": "score"},
}

PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "smoke": (
        "Two games for a few seconds, to check an installation. It learns nothing.",
        {
            "tasks": ["starpilot", "bossfight"],
            "network": "small",
            "num_levels": 5,
            "steps_per_task": 1024,
            "ppo": {"num_envs": 16, "rollout_steps": 32, "epochs": 1, "minibatches": 4},
            "memory": {"budget": 12_000_000, "episodes": 12, "batch_size": 16},
            "ewc": {"samples": 32},
            "mas": {"samples": 32},
            "adapt": {"steps": 50, "batch_size": 64},
            "consolidate": {"states": 64, "steps": 50},
            "eval": {"episodes": 4, "every": 512, "periodic_episodes": 2},
            "analysis": {"states": 8, "clip_steps": 8},
        },
    ),
    "demo": (
        "A small CNN on five levels of two games: minutes on two cores.",
        {
            "tasks": ["starpilot", "coinrun"],
            "network": "small",
            "num_levels": 5,
            "steps_per_task": 307_200,
            "ppo": {"rollout_steps": 64, "epochs": 2, "minibatches": 16, "gamma": 0.99},
            "memory": {"budget": 100_000_000, "episodes": 128},
            "consolidate": _SHORT_MERGES,
            "eval": {"every": 102_400, "periodic_episodes": 16},
        },
    ),
    "small": ("A small CNN on five levels of three games, with 250 kB of memory: for ranking methods.", _SMALL),
    "small_levels": (
        "As small, with one game through three disjoint ranges of levels.",
        _SMALL | {"tasks": ["starpilot"] * 3, "shift_levels": True},
    ),
    "paper": ("The IMPALA CNN with OpenAI's PPO settings on 200 levels of the paper's five games.", {}),
    "fast": (
        "As paper, with short tasks, and a CNN and PPO settings that reach a given return in less time.",
        _FAST,
    ),
    "bench": ("As fast, on four games with 8 MB of memory: for ranking methods on levels never seen.", _BENCH),
    "bench_levels": (
        "As bench, with one game through four disjoint ranges of levels.",
        _BENCH | {"tasks": ["starpilot"] * 4, "shift_levels": True},
    ),
    "levels": (
        "As paper, with one game through five disjoint ranges of levels.",
        {"tasks": ["starpilot"] * 5, "shift_levels": True},
    ),
    "cora": (
        "As paper, with CORA's six games, five cycles, task length and evaluation interval.",
        {
            "tasks": ["climber", "dodgeball", "ninja", "starpilot", "bigfish", "fruitbot"],
            "cycles": 5,
            "steps_per_task": 5_000_000,
            "eval": {"every": 250_000},
        },
    ),
    "atari": (
        "CORA's six Atari games with all 18 actions, for five cycles, with DQN's CNN and CleanRL's PPO settings.",
        {
            "tasks": [{"game": f"envpool:{game}-v5", "full_action_space": True} for game in _ATARI_GAMES],
            "network": "nature",
            "cycles": 5,
            "steps_per_task": 50_000_000,
            "ppo": {"num_envs": 8, "rollout_steps": 128, "epochs": 4, "minibatches": 4, "gamma": 0.99}
            | {"lr": 2.5e-4, "clip": 0.1, "scale_rewards": False},
            "memory": {"episodes": 32},
            "eval": {"episodes": 32, "every": 5_000_000, "periodic_episodes": 8},
        },
    ),
    "minigrid": (
        "Three MiniGrid tasks, from their symbolic view: minutes on one core.",
        {
            "tasks": [{"game": f"envpool:MiniGrid-{game}-v0", "score_range": [0, 1]} for game in _MINIGRID_GAMES],
            "network": "minigrid",
            "steps_per_task": 122_880,
            "ppo": {"num_envs": 32, "rollout_steps": 64, "epochs": 4, "minibatches": 8, "gamma": 0.99, "lr": 1e-3},
            "memory": {"budget": 1_000_000, "episodes": 128},
            "eval": {"every": 30_720},
        },
    ),
}


def preset_config(name: str) -> RunConfig:
    name = choice("preset", name, PRESETS)
    return from_dict(RunConfig, {"preset": name, **PRESETS[name][1]})
