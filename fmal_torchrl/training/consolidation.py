"""Distilling all tasks into the whole network: the last step of ``fmal_plus``."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs import EnvBase

from fmal_torchrl.checks import real_number, whole_number
from fmal_torchrl.frames import SCALE_KEY, channels_last, take_rows
from fmal_torchrl.memory.recording import annotate, draw_states
from fmal_torchrl.memory.task_memory import TaskMemory, TaskName
from fmal_torchrl.objectives.distillation import DistillationLoss
from fmal_torchrl.seeding import derive_seed, private_random_stream


def consolidate_policy(
    actor: TensorDictModuleBase,
    memory: TaskMemory,
    env: EnvBase,
    task: TaskName,
    *,
    states: int = 8192,
    episodes: int = 128,
    steps: int = 1500,
    batch_size: int = 32,
    lr: float = 3e-3,
    dropout: float = 0.3,
    weight_decay: float = 0.3,
) -> TensorDictModuleBase:
    """A copy of ``actor`` whose every layer is fitted to the stored policies and to its own on the current task.

    Call it after training ``task`` and before recording it, while the old tasks still have the whole memory.
    This resets ``env``. Neither ``actor`` nor ``memory`` changes.

    Args:
        actor: the trained actor.
        memory: the states and logits of the old tasks. Any of ``task`` are left out.
        env: the environment of the task just trained.
        task: that task's name.
        states: the number of states played in ``env``. They are not kept.
        episodes: the least number of episodes to draw them from.
        steps: the number of AdamW steps.
        batch_size: the number of states of each task per step.
        lr: the first learning rate, which falls to zero along a cosine.
        dropout: the share of the widest dense layer's inputs that each state loses.
        weight_decay: AdamW's.
    """
    states, episodes = whole_number("states", states), whole_number("episodes", episodes)
    steps, batch_size = whole_number("steps", steps), whole_number("batch_size", batch_size)
    dropout = real_number("dropout", dropout, 0, 0.99)
    student = copy.deepcopy(actor)
    loss, weights = DistillationLoss(student), [each for each in student.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(
        weights, lr=real_number("lr", lr), weight_decay=real_number("weight_decay", weight_decay), fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    old_tasks = sum(name != task for name in memory.tasks)
    if not old_tasks:
        return student
    read = (*actor.in_keys, SCALE_KEY, "logits")
    with private_random_stream(derive_seed(memory.seed, "consolidate")):
        current = annotate(actor, draw_states(actor, env, states, episodes), memory.layer).apply(channels_last)

        def draw() -> TensorDictBase:
            old = memory.sample(old_tasks * batch_size, exclude=task, generator=torch.default_generator)
            new = take_rows(current, torch.randint(len(current), (batch_size,)))
            return TensorDict.cat([rows.select(*read, strict=False) for rows in (old, new)])

        with torch.enable_grad(), _dropping_features(student, dropout):
            for _ in range(steps):
                optimizer.zero_grad()
                loss(draw())["loss_distill"].backward()
                optimizer.step()
                schedule.step()
    optimizer.zero_grad()
    if not all(each.isfinite().all() for each in weights):
        raise FloatingPointError("Consolidation diverged. Lower its learning rate.")
    return student


@contextmanager
def _dropping_features(actor: nn.Module, share: float) -> Iterator[None]:
    """A network memorises a few hundred states, and dropout makes it fit their neighbours too."""
    dense = sorted((each for each in actor.modules() if isinstance(each, nn.Linear)), key=lambda each: each.in_features)
    hooks = [
        widest.register_forward_pre_hook(lambda _, inputs: nn.functional.dropout(inputs[0], share))
        for widest in dense[-1:]
    ]
    yield
    for hook in hooks:
        hook.remove()
