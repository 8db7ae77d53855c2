"""Choosing the states that stand best for all the others."""

import math
from contextlib import ExitStack

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from fmal_torchrl.core.frames import take_rows
from fmal_torchrl.objectives.actor import actor_logits, find_logits_key

_CANDIDATES_PER_STATE = 16
_BLOCK = 8192  # Choosing takes time in proportion to candidates times states, so more are taken a block at a time.
_TRIALS = 32
_CHUNK = 256


def candidates_for(count: int) -> int:
    return max(2 * count, min(_CANDIDATES_PER_STATE * count, _BLOCK))


def covering_states(policy: TensorDictModuleBase, candidates: TensorDictBase, count: int) -> TensorDictBase:
    """``count`` rows by greedy k-means++ on the policy's last hidden units. Every prefix is such a choice too."""
    if count >= len(candidates):
        return candidates
    from sklearn.cluster import kmeans_plusplus  # It takes a second to load.

    units = torch.cat([_last_hidden_units(policy, chunk) for chunk in candidates.split(_CHUNK)])
    blocks = torch.arange(len(units)).tensor_split(math.ceil(len(units) / _BLOCK))
    chosen = []
    for block in blocks:
        points, seed = units[block].double().cpu().numpy(), int(torch.randint(2**31, ()))
        _, rows = kmeans_plusplus(points, math.ceil(count / len(blocks)), random_state=seed, n_local_trials=_TRIALS)
        chosen.append(block[rows])
    return take_rows(candidates, torch.stack(chosen, 1).flatten()[:count])


def _last_hidden_units(policy: TensorDictModuleBase, states: TensorDictBase) -> Tensor:
    """The input of the last dense layer that runs, or the logits of a network without one."""
    inputs: list[Tensor] = []
    with torch.no_grad(), ExitStack() as hooks:
        for layer in (each for each in policy.modules() if isinstance(each, nn.Linear)):
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0])))
        logits = actor_logits(policy, states, find_logits_key(policy))
    return (inputs[-1] if inputs else logits.nan_to_num(neginf=0)).reshape(len(states), -1)
