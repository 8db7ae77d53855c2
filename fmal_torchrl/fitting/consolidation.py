"""Merging the learner of a new task into the policy of the old ones: the last step of ``fmal_plus``."""

import math

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from fmal_torchrl.core.checks import real_number, whole_number
from fmal_torchrl.core.frames import channels_last, pack_frames
from fmal_torchrl.core.modules import copy_of, device_of, plain_modes
from fmal_torchrl.core.seeding import derive_seed, private_random_stream
from fmal_torchrl.fitting.collages import OldStates
from fmal_torchrl.fitting.merge_loss import MergeLoss
from fmal_torchrl.fitting.minimising import minimise
from fmal_torchrl.fitting.muon import MuonAndAdam
from fmal_torchrl.memory.recording import draw_states
from fmal_torchrl.memory.task_memory import TaskMemory, TaskName

_DRAWN_AT_ONCE, _CHUNK = 8192, 256


def consolidate_policy(
    actor: TensorDictModuleBase,
    memory: TaskMemory,
    env: EnvBase,
    task: TaskName,
    *,
    previous: TensorDictModuleBase | None,
    states: int = 32_768,
    episodes: int = 128,
    steps: int = 6000,
    batch_size: int = 96,
    lr: float = 6e-3,
    weight_decay: float = 0.1,
    hidden_weight: float = 1.0,
) -> TensorDictModuleBase:
    """A copy of ``previous`` that is fitted to play ``task`` as ``actor`` does, and the old tasks as before.

    Call it after training ``task`` and before recording it, while the old tasks still have the whole memory.
    The copy is in evaluation mode. This resets ``env``. No other argument changes.

    Args:
        actor: the trained actor.
        memory: the states and logits of the old tasks. Those of ``task`` are left out, and if no others are
            there, the result is a copy of ``actor``.
        env: the environment of the task just trained.
        task: that task's name.
        previous: what this function returned after the last task. It labels collages of the stored frames. With
            None, as for the first task, the copy starts as ``actor`` and has only the stored logits to go by.
        states: the number of states played in ``env``. They are not kept.
        episodes: the least number of episodes to draw them from.
        steps: the number of optimiser steps: Muon's for the inner weights, and Adam's for the rest.
        batch_size: the number of states per step. Tasks share them equally, but ``task`` gets at least a third.
        lr: Muon's first learning rate, which falls to zero along a cosine. Adam's is a quarter of it.
        weight_decay: of the inner weights, as in AdamW.
        hidden_weight: of the error in the last hidden layer, beside the KL divergence from each teacher.
    """
    states, episodes = whole_number("states", states), whole_number("episodes", episodes)
    steps, batch_size = whole_number("steps", steps), whole_number("batch_size", batch_size, low=2)
    lr, weight_decay = real_number("lr", lr), real_number("weight_decay", weight_decay)
    hidden_weight = real_number("hidden_weight", hidden_weight)
    if previous is not None and not set(previous.parameters()).isdisjoint(actor.parameters()):
        raise ValueError("previous shares weights with the actor, and so has forgotten as much. Pass the last result.")
    if not memory.has_task_besides(task):
        with plain_modes(device_of(actor)):
            return copy_of(actor)
    with private_random_stream(derive_seed(memory.seed, "consolidate")):
        new = _own_play(actor, env, states, episodes)
        with plain_modes(device_of(actor)):
            student = copy_of(actor if previous is None else previous)
            loss = MergeLoss(student, actor, new, previous, OldStates(memory, task), batch_size, hidden_weight)
            minimise(loss, _optimizer(student, loss, lr, weight_decay), steps, "Consolidation")
    return student


def _own_play(actor: TensorDictModuleBase, env: EnvBase, states: int, episodes: int) -> TensorDictBase:
    """The actor's inputs, drawn a part at a time since a draw takes several times the room of its result."""
    parts, draws = [], math.ceil(states / _DRAWN_AT_ONCE)
    for _ in range(draws):
        played = draw_states(actor, env, math.ceil(states / draws), math.ceil(episodes / draws))
        parts += [pack_frames(chunk) for chunk in played.select(*actor.in_keys).split(_CHUNK)]
    return TensorDict.cat(parts).apply(channels_last)


def _optimizer(student: TensorDictModuleBase, loss: MergeLoss, lr: float, weight_decay: float) -> MuonAndAdam:
    weights = [each for each in student.parameters() if each.requires_grad]
    inner = [each for each in weights if each.ndim > 1 and len(each) != loss.actions]
    fitted = [*weights, *loss.own_parameters]
    return MuonAndAdam(fitted, inner, lr=lr / 4, muon_lr=lr, momentum=0.8, muon_decay=weight_decay)
