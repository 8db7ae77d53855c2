"""Refitting the dense layers to the stored logits (Eq. 8)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from fmal_torchrl.core.checks import real_number, whole_number
from fmal_torchrl.core.frames import SCALE_KEY, take, unpack_frames
from fmal_torchrl.core.modules import copy_of, device_of, plain_modes
from fmal_torchrl.core.seeding import derive_seed
from fmal_torchrl.fitting.minimising import minimise
from fmal_torchrl.fitting.muon import MuonAndAdam
from fmal_torchrl.memory.task_memory import TaskMemory
from fmal_torchrl.objectives.actor import actor_feature_maps, actor_logits, find_logits_key
from fmal_torchrl.objectives.logit_matching import LogitMatchingLoss


def adapt_policy(
    actor: TensorDictModuleBase,
    memory: TaskMemory,
    *,
    steps: int = 2000,
    batch_size: int = 256,
    lr: float = 1e-3,
) -> TensorDictModuleBase:
    """A copy of ``actor``, in evaluation mode, whose dense layers are fitted to the stored logits of all tasks.

    The copy's CNN, everything up to the memory's layer, is bit-identical to the original's. Neither
    ``actor`` nor ``memory`` changes. Record the last task first, or the copy will forget it.

    Args:
        actor: the trained actor.
        memory: the states and logits of every task to keep.
        steps: the number of Adam steps.
        batch_size: the number of states per step, shared equally among tasks.
        lr: the first learning rate, which falls to zero along a cosine.
    """
    steps, batch_size = whole_number("steps", steps), whole_number("batch_size", batch_size)
    lr = real_number("lr", lr)
    generator = torch.Generator().manual_seed(derive_seed(memory.seed, "adapt"))
    with plain_modes(device_of(actor)), torch.enable_grad():
        probe, adapted = memory.sample(2, generator=generator), copy_of(actor)
        loss = LogitMatchingLoss(adapted, alpha=1)
        with _frozen_cnn(adapted, probe, memory.layer) as (cnn, dense), _replaying_cnn(adapted, cnn, memory) as prepare:

            def error() -> Tensor:
                return loss(prepare(memory.sample(batch_size, generator=generator)))["loss_logits"]

            minimise(error, MuonAndAdam(dense, lr=lr), steps, "Adaptation")
    return adapted


@contextmanager
def _frozen_cnn(
    actor: TensorDictModuleBase, probe: TensorDictBase, layer: str | None
) -> Iterator[tuple[set[nn.Parameter], list[nn.Parameter]]]:
    """Yields the parameters that any feature map depends on, frozen, and the other trainable ones."""
    trainable = {p: p.requires_grad for p in actor.parameters() if p.is_floating_point()}
    for parameter in trainable:
        parameter.requires_grad_(True)
    maps, _ = actor_feature_maps(actor, probe, find_logits_key(actor), layer)
    gradients = torch.autograd.grad([features.sum() for features in maps], list(trainable), allow_unused=True)
    cnn = {parameter for parameter, gradient in zip(trainable, gradients, strict=True) if gradient is not None}
    dense = [parameter for parameter, wanted in trainable.items() if wanted and parameter not in cnn]
    if not dense:
        raise ValueError("The actor has no trainable layer after its CNN to adapt. Record with an earlier layer=.")
    for parameter, wanted in trainable.items():
        parameter.requires_grad_(wanted and parameter not in cnn)
    yield cnn, dense
    for parameter, wanted in trainable.items():
        parameter.requires_grad_(wanted)


@contextmanager
def _replaying_cnn(
    actor: TensorDictModuleBase, cnn: set[nn.Parameter], memory: TaskMemory
) -> Iterator[Callable[[TensorDictBase], TensorDictBase]]:
    """Computes the frozen part once for all rows. Yields a function to pass each sample through."""
    chunks = memory[:].split(128)
    frozen = [part for part in actor.modules() if (own := set(part.parameters())) and own <= cnn]
    first_calls = _calls(actor, frozen, chunks[0])
    # The module that returns last is the outermost at the end of the CNN.
    reusable = [
        part
        for part, output in first_calls
        if isinstance(output, Tensor)
        and output.shape[:1] == chunks[0].shape
        and sum(other is part for other, _ in first_calls) == 1
    ]
    if not reusable:
        yield lambda batch: batch
        return
    block = reusable[-1]
    outputs = torch.cat([output for chunk in chunks for _, output in _calls(actor, [block], chunk)])

    def replay(rows: Tensor) -> None:
        block.forward = lambda *args, **kwargs: take(outputs, rows)

    # Restoring float frames would take most of a step. Where only the block reads them, blank ones will do.
    blanks: dict[int, TensorDictBase] = {}

    def blanked(batch: TensorDictBase) -> TensorDictBase:
        if len(batch) not in blanks:
            frames = unpack_frames(batch).select(*batch[SCALE_KEY].keys(True, True))
            weights = next(actor.parameters())
            blanks[len(batch)] = frames.apply(lambda values: weights.new_zeros(values.shape))
        return batch.exclude(SCALE_KEY).copy().update(blanks[len(batch)])

    replay(torch.arange(len(chunks[0])))
    with torch.no_grad():
        can_blank = SCALE_KEY in chunks[0] and torch.equal(
            *(actor_logits(actor, batch, find_logits_key(actor)) for batch in (chunks[0], blanked(chunks[0])))
        )

    def prepare(batch: TensorDictBase) -> TensorDictBase:
        replay(batch["index"])
        return blanked(batch) if can_blank else batch

    yield prepare
    del block.forward


def _calls(actor: TensorDictModuleBase, parts: list[nn.Module], states: TensorDictBase) -> list[tuple[nn.Module, Any]]:
    """Runs the actor, and lists what ``parts`` returned, in order."""
    calls: list[tuple[nn.Module, Any]] = []

    def note(part: nn.Module, inputs: Any, output: Any) -> None:
        # An in-place activation may follow.
        calls.append((part, output.clone() if isinstance(output, Tensor) else None))

    hooks = [part.register_forward_hook(note, prepend=True) for part in parts]
    with torch.no_grad():
        actor_logits(actor, states, find_logits_key(actor))
    for hook in hooks:
        hook.remove()
    return calls
