"""Distilling all tasks into the whole network: the last step of ``fmal_plus``."""

from collections.abc import Callable

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import EnvBase

from fmal_torchrl.core.checks import real_number, whole_number
from fmal_torchrl.core.frames import SCALE_KEY, channels_last, take_rows
from fmal_torchrl.core.modules import copy_of, device_of, fixed_weights, plain_modes
from fmal_torchrl.core.seeding import derive_seed, private_random_stream
from fmal_torchrl.fitting.minimising import minimise
from fmal_torchrl.memory.packing import unpack_network
from fmal_torchrl.memory.recording import annotate, draw_states
from fmal_torchrl.memory.task_memory import TaskMemory, TaskName
from fmal_torchrl.objectives.actor import actor_logits, find_logits_key
from fmal_torchrl.objectives.distillation import DistillationLoss


def consolidate_policy(
    actor: TensorDictModuleBase,
    memory: TaskMemory,
    env: EnvBase,
    task: TaskName,
    *,
    states: int = 8192,
    episodes: int = 128,
    steps: int = 2500,
    batch_size: int = 24,
    lr: float = 3e-3,
    weight_decay: float = 0.1,
) -> TensorDictModuleBase:
    """A copy of ``actor`` whose every layer is fitted to the stored policies and to its own on the current task.

    Call it after training ``task`` and before recording it, while the old tasks still have the whole memory.
    The copy is in evaluation mode. This resets ``env``. Neither ``actor`` nor ``memory`` changes.

    Args:
        actor: the trained actor.
        memory: the states, logits and any teachers of the old tasks. Those of ``task`` are left out.
        env: the environment of the task just trained.
        task: that task's name.
        states: the number of states played in ``env``. They are not kept.
        episodes: the least number of episodes to draw them from.
        steps: the number of AdamW steps.
        batch_size: the number of states of each task per step. A task with a teacher adds twice as many collages.
        lr: the first learning rate, which falls to zero along a cosine.
        weight_decay: AdamW's.
    """
    states, episodes = whole_number("states", states), whole_number("episodes", episodes)
    steps, batch_size = whole_number("steps", steps), whole_number("batch_size", batch_size)
    lr, weight_decay = real_number("lr", lr), real_number("weight_decay", weight_decay)
    with private_random_stream(derive_seed(memory.seed, "consolidate")):
        played = draw_states(actor, env, states, episodes) if memory.has_task_besides(task) else None
        with plain_modes(device_of(actor)):
            student = copy_of(actor)
            if played is not None:
                loss, draw = DistillationLoss(student, alpha=1), _batches(actor, memory, played, task, batch_size)
                weights = [each for each in student.parameters() if each.requires_grad]
                optimizer = torch.optim.AdamW(weights, lr=lr, weight_decay=weight_decay, fused=True)
                minimise(lambda: loss(draw())["loss_distill"], optimizer, steps, "Consolidation")
    return student


def _batches(
    actor: TensorDictModuleBase, memory: TaskMemory, played: TensorDictBase, task: TaskName, batch_size: int
) -> Callable[[], TensorDictBase]:
    """A function that draws the states of one step, with their target logits."""
    old_tasks = [name for name in memory.tasks if name != task]
    teachers = [unpack_network(memory.teachers[name], actor) if name in memory.teachers else None for name in old_tasks]
    read, logits_key = (*actor.in_keys, SCALE_KEY, "logits"), find_logits_key(actor)
    current = annotate(actor, played, memory.layer).select(*read, strict=False).apply(channels_last)

    def draw() -> TensorDictBase:
        parts = [take_rows(current, torch.randint(len(current), (batch_size,)))]
        old = memory.sample(2 * batch_size * len(old_tasks), exclude=task, generator=torch.default_generator)
        old = take_rows(old.select(*read, strict=False), old["task"].argsort(stable=True))
        for rows, teacher in zip(old.split(2 * batch_size), teachers, strict=True):
            parts.append(rows[:batch_size])
            if teacher is not None:
                collages = rows.apply(_collages)
                with fixed_weights(device_of(teacher)):
                    parts.append(collages.set("logits", actor_logits(teacher, collages, logits_key).to(rows["logits"])))
        return TensorDict.cat(parts)

    return draw


def _collages(values: Tensor) -> Tensor:
    """Each image ``[C, H, W]`` with a patch of the one before it, moved by up to a pixel. Others are kept."""
    if values.ndim != 4:
        return values
    patch = [slice(None)] * 2
    for length in values.shape[2:]:
        size = int(torch.randint(length // 4, 3 * length // 4 + 1, ()))
        start = int(torch.randint(length - size + 1, ()))
        patch.append(slice(start, start + size))
    collages = values.clone()
    collages[tuple(patch)] = values[tuple(patch)].roll(1, 0)
    for axis in (2, 3):
        shift = int(torch.randint(-1, 2, ()))
        length = values.shape[axis] - abs(shift)
        collages.narrow(axis, max(shift, 0), length).copy_(collages.narrow(axis, max(-shift, 0), length).clone())
    return collages
