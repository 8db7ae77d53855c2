"""Merging the learner of a new task into the policy of the old ones: the last step of ``fmal_plus``."""

from collections.abc import Callable

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from fmal_torchrl.core.checks import real_number, whole_number
from fmal_torchrl.core.frames import SCALE_KEY, channels_last, pack_frames, take_rows
from fmal_torchrl.core.modules import copy_of, device_of, fixed_weights, plain_modes
from fmal_torchrl.core.seeding import derive_seed, private_random_stream
from fmal_torchrl.fitting.collages import OldStates
from fmal_torchrl.fitting.minimising import minimise
from fmal_torchrl.fitting.muon import MuonAndAdam
from fmal_torchrl.memory.recording import draw_states
from fmal_torchrl.memory.task_memory import TaskMemory, TaskName
from fmal_torchrl.objectives.actor import actor_logits, find_logits_key
from fmal_torchrl.objectives.attention import at_least_float32
from fmal_torchrl.objectives.distillation import DistillationLoss

_COLLAGE_SHARE = 0.75
_CHUNK = 256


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
    batch_size: int = 48,
    lr: float = 2e-3,
    weight_decay: float = 0.0,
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
        steps: the number of optimiser steps: Muon's for weights, and Adam's for biases and gains.
        batch_size: the number of states of ``task`` per step. The old tasks share as many again.
        lr: the first learning rate, which falls to zero along a cosine.
        weight_decay: decoupled, as in AdamW.
    """
    states, episodes = whole_number("states", states), whole_number("episodes", episodes)
    steps, batch_size = whole_number("steps", steps), whole_number("batch_size", batch_size)
    lr, weight_decay = real_number("lr", lr), real_number("weight_decay", weight_decay)
    if previous is not None and not set(previous.parameters()).isdisjoint(actor.parameters()):
        raise ValueError("previous shares weights with the actor, and so has forgotten as much. Pass the last result.")
    with private_random_stream(derive_seed(memory.seed, "consolidate")):
        played = draw_states(actor, env, states, episodes) if memory.has_task_besides(task) else None
        with plain_modes(device_of(actor)):
            if played is None:
                return copy_of(actor)
            student = copy_of(actor if previous is None else previous)
            new = _labelled(actor, pack_frames(played).apply(channels_last))
            loss, draw = (
                DistillationLoss(student, alpha=1),
                _batches(new, OldStates(memory, task), previous, batch_size),
            )
            weights = [each for each in student.parameters() if each.requires_grad]
            optimizer = MuonAndAdam(weights, (w for w in weights if w.ndim > 1), lr=lr, weight_decay=weight_decay)
            minimise(lambda: loss(draw())["loss_distill"], optimizer, steps, "Consolidation")
    return student


def _batches(
    new: TensorDictBase, old: OldStates, previous: TensorDictModuleBase | None, batch_size: int
) -> Callable[[], TensorDictBase]:
    """A function that draws the states of one step, with their target logits."""
    collages = 0 if previous is None else int(_COLLAGE_SHARE * batch_size)

    def draw() -> TensorDictBase:
        # The stored logits are those of each task's own learner, so that errors do not add up over merges.
        parts = [take_rows(new, torch.randint(len(new), (batch_size,))), old.plain(batch_size - collages)]
        if previous is not None and collages:
            parts.append(_labelled(previous, old.collages(collages)))
        return TensorDict.cat([part.select(*new.keys(True, True)) for part in parts])

    return draw


def _labelled(teacher: TensorDictModuleBase, states: TensorDictBase) -> TensorDictBase:
    """The teacher's inputs among ``states``, and its logits."""
    inputs, key = states.select(*teacher.in_keys, SCALE_KEY, strict=False), find_logits_key(teacher)
    with fixed_weights(device_of(teacher)):
        logits = torch.cat([actor_logits(teacher, chunk, key) for chunk in inputs.split(_CHUNK)])
    return inputs.set("logits", at_least_float32(logits).cpu())
