"""Playing whole episodes, for recording and evaluation alike."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType, TransformedEnv, set_exploration_type

from fmal_torchrl.core.frames import take_rows
from fmal_torchrl.core.modules import device_of, evaluating, fixed_weights, refuse_recurrent, require_keys

MAX_EPISODE_STEPS = 100_000


def play_round(
    policy: TensorDictModuleBase,
    env: EnvBase,
    on_step: Callable[[int, TensorDictBase, Tensor], None],
    *,
    greedy: bool = False,
) -> None:
    """Reset ``env`` and play one episode to its end in each of its environments.

    Waiting for all of them is what keeps short episodes from being over-represented. ``on_step`` gets the
    time, the step as a flat batch, and the indices of the environments that were still playing.
    """
    # TorchRL's own batched environments fail on a partial step when a transform outside them reshapes frames.
    can_skip = getattr(type(env.base_env if isinstance(env, TransformedEnv) else env), "can_skip_games", False)
    with acting(policy, greedy) as device:
        state = env.reset()
        require_keys(state, policy.in_keys)
        playing = torch.arange(state.numel())
        for time in range(MAX_EPISODE_STEPS):
            state.set(env.action_key, _act(policy, device, state, playing, env.action_key))
            if can_skip and len(playing) < state.numel():
                stepping = torch.zeros(state.numel(), dtype=torch.bool).index_fill_(0, playing, True)
                state.set("_step", stepping)
            step, state = env.step_and_maybe_reset(state)
            step = _flat(step)
            on_step(time, step, playing)
            playing = playing[~step["next", "done"].reshape(-1).cpu()[playing]]
            if not len(playing):
                return
    warn_of_cut(len(playing))


@contextmanager
def acting(policy: TensorDictModuleBase, greedy: bool) -> Iterator[torch.device]:
    refuse_recurrent(policy)
    exploration = ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM
    with fixed_weights(device := device_of(policy)), evaluating(policy), set_exploration_type(exploration):
        yield device


def warn_of_cut(episodes: int) -> None:
    warnings.warn(
        f"{episodes} episodes were cut after {MAX_EPISODE_STEPS:,} steps, and count as they stood. Give the "
        "environment a time limit, for example with StepCounter(max_steps=...).",
        stacklevel=4,
    )


def action_of(policy: TensorDictModuleBase, inputs: TensorDictBase, action_key: NestedKey) -> Tensor:
    if (chosen := policy(inputs).get(action_key, None)) is None:
        raise KeyError(f"The policy wrote no {action_key!r}. To play, wrap the network in a ProbabilisticActor.")
    return chosen


def _act(
    policy: TensorDictModuleBase,
    device: torch.device,
    state: TensorDictBase,
    playing: Tensor,
    action_key: NestedKey,
) -> Tensor:
    inputs = _flat(state.select(*policy.in_keys))
    if len(playing) < len(inputs):
        inputs = take_rows(inputs, playing)
    chosen = action_of(policy, inputs.to(device), action_key)
    # Finished environments get any valid action, in case the environment steps them regardless.
    actions = chosen[0].expand(state.numel(), *chosen.shape[1:]).clone()
    actions[playing] = chosen
    return actions.reshape(state.shape + chosen.shape[1:]).to(state["done"].device)


def _flat(batch: TensorDictBase) -> TensorDictBase:
    return batch if batch.ndim == 1 else batch.reshape(-1)
