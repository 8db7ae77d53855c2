"""Choosing which states of a task to keep, and computing their maps and logits."""

import math

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import EnvBase

from fmal_torchrl.core.episodes import play_round
from fmal_torchrl.core.frames import blank_rows, on_cpu, pack_frames, take_rows
from fmal_torchrl.objectives.actor import actor_feature_maps, find_logits_key
from fmal_torchrl.objectives.attention import action_indices, at_least_float32, attention_map, direction

# An episode offers this many times its share of states, to make up for short episodes and rare levels.
_SURPLUS = 4
_CHUNK = 128


def draw_states(policy: TensorDictModuleBase, env: EnvBase, count: int, episodes: int) -> TensorDictBase:
    """Play at least ``episodes`` whole episodes and return ``count`` states with their actions.

    Levels (the environment's ``level`` entry, if any) get equal shares, as do the episodes of a level, and
    an episode's share is uniform over its steps. Every prefix of the result is just as even.
    """
    num_envs = env.batch_size.numel()
    rounds = math.ceil(episodes / num_envs)
    per_episode = math.ceil(_SURPLUS * count / (rounds * num_envs))
    reservoirs: list[TensorDictBase] = []
    offers: list[TensorDictBase] = []
    while len(offers) < rounds or sum(map(len, offers)) < count:
        reservoir, offer = _draw_round(policy, env, per_episode)
        offer["episode"] += len(offers) * num_envs
        offer["round"] = torch.full(offer.shape, len(offers))
        reservoirs.append(reservoir)
        offers.append(offer)
    candidates = TensorDict.cat(offers)
    order = torch.randperm(len(candidates))
    for group in ("episode", "level"):
        order = order[_turn_in_group(candidates[group][order]).argsort(stable=True)]
    chosen = candidates[order[:count]]
    # Only the chosen states are copied, so that recording needs little more room than the reservoirs.
    states = blank_rows(reservoirs[0], count)
    for index, reservoir in enumerate(reservoirs):
        here = (chosen["round"] == index).nonzero().squeeze(1)
        states[here] = take_rows(reservoir, chosen["row"][here])
    return states


def annotate(
    policy: TensorDictModuleBase, states: TensorDictBase, layer: str | None, *, features: bool = False
) -> TensorDictBase:
    """Pack a flat batch of states as uint8, with the policy's logits and map on each packed state."""
    logits_key = find_logits_key(policy)
    chunks = []
    for chunk in pack_frames(states).split(_CHUNK):
        with torch.no_grad():
            maps, logits = actor_feature_maps(policy, chunk, logits_key, layer)
            action = action_indices(chunk["action"].to(logits.device), logits)
            notes = {
                "action": action,
                "attention_map": attention_map(maps[-1], logits, action),
                "logits": at_least_float32(logits.detach()),
            }
            if features:  # Eq. 6 needs only the direction, for which float16 has range and digits enough.
                notes["features"] = direction(maps[-1])[0].reshape(maps[-1].shape).half()
        chunks.append(chunk.copy().update({key: values.cpu() for key, values in notes.items()}))
    return TensorDict.cat(chunks)


def _draw_round(policy: TensorDictModuleBase, env: EnvBase, per_episode: int) -> tuple[TensorDictBase, TensorDictBase]:
    """A uniform reservoir of each episode's steps, and the row, episode and level of each state in it."""
    num_envs = env.batch_size.numel()
    filled = torch.zeros(num_envs * per_episode, dtype=torch.bool)
    reservoir = TensorDict(batch_size=filled.shape)
    level = torch.zeros(num_envs, dtype=torch.long)

    def offer(time: int, step: TensorDictBase, playing: Tensor) -> None:
        if time == 0 and "level" in step:
            level.copy_(step["level"].reshape(num_envs))
        slot = torch.full_like(playing, time) if time < per_episode else torch.randint_like(playing, time + 1)
        kept = slot < per_episode
        if kept.any():
            state = step.select(*policy.in_keys).set("action", step[env.action_key])
            rows = playing[kept] * per_episode + slot[kept]
            if time == 0:
                reservoir.update(blank_rows(on_cpu(state), len(filled)))
            reservoir[rows] = on_cpu(take_rows(state, playing[kept]))
            filled[rows] = True

    play_round(policy, env, offer)
    rows = filled.nonzero().squeeze(1)
    episode = rows // per_episode
    if 2 * len(rows) < len(filled):  # Short episodes take many rounds, whose empty slots would fill the RAM.
        reservoir, rows = take_rows(reservoir, rows), torch.arange(len(rows))
    return reservoir, TensorDict(row=rows, episode=episode, level=level[episode], batch_size=rows.shape)


def _turn_in_group(groups: Tensor) -> Tensor:
    """For each item, the number of earlier items of its group."""
    ordered, order = groups.sort(stable=True)
    turn = torch.empty_like(order)
    turn[order] = torch.arange(len(groups)) - torch.searchsorted(ordered, ordered)
    return turn
