"""Equations 5 and 6 of the paper."""

import torch
from torch import Tensor

from fmal_torchrl.core.modules import plain_modes, usable_by_autograd


def attention_map(features: Tensor, logits: Tensor, action: Tensor) -> Tensor:
    """Equation 5: ``Q = sum_k (dy_c / dA_k) * A_k``, differentiable through both factors.

    Args:
        features: the CNN's output ``A``, ``[B, K, H, W]``.
        logits: the raw logits ``y``, ``[B, n]``, computed from ``features`` with gradients on.
        action: the action ``c`` of each sample, as indices ``[B]`` or one-hot ``[B, n]``.

    Returns:
        The maps, ``[B, H, W]``, in at least float32.
    """
    if features.ndim != 4 or logits.ndim != 2 or len(features) != len(logits):
        raise ValueError(
            f"Expected features [B, K, H, W] and logits [B, n], got {list(features.shape)} and "
            f"{list(logits.shape)}. Pass the CNN's output before it is flattened."
        )
    if not (features.requires_grad and logits.requires_grad):
        raise ValueError(
            "The features and logits carry no gradient. Compute both outside torch.no_grad(), without "
            "detaching; for a frozen CNN, call features.requires_grad_() before the dense layers."
        )
    differentiable = torch.is_grad_enabled()
    with plain_modes(logits.device), torch.enable_grad():
        chosen = logits.gather(1, usable_by_autograd(action_indices(action, logits)).unsqueeze(1)).sum()
        (weights,) = torch.autograd.grad(
            chosen, features, create_graph=differentiable, retain_graph=True, allow_unused=True
        )
    if weights is None:
        raise ValueError(
            "The logits do not depend on these features. Use the output of the CNN that feeds the actor's dense "
            "layers; for a loss or a memory, name it with layer=."
        )
    return (at_least_float32(weights) * at_least_float32(features)).sum(1)


def attention_distance(current: Tensor, stored: Tensor, p: float = 1) -> Tensor:
    """Equation 6: ``|| current / ||current||_2 - stored / ||stored||_2 ||_p`` for each sample.

    Takes two batches of maps ``[B, ...]`` and returns ``[B]``, in at least float32. An all-zero
    map has no direction: it stays zero, and its sample passes no gradient.
    """
    if current.shape != stored.shape or current.ndim < 2:
        raise ValueError(
            f"The current maps have shape {list(current.shape)} and the stored ones {list(stored.shape)}; "
            "both must be the same [B, H, W]. Record the memory with the actor and layer that the loss uses."
        )
    if not p >= 1:
        raise ValueError(f"p must be at least 1 to give a norm, not {p!r}.")
    current, current_is_blank = direction(current)
    stored, stored_is_blank = direction(stored)
    distance = torch.linalg.vector_norm(current - stored, ord=p, dim=1)
    return torch.where(current_is_blank | stored_is_blank, distance.detach(), distance)


def action_indices(action: Tensor, logits: Tensor) -> Tensor:
    """Indices ``[B]`` from actions given as ``[B]``, ``[B, 1]`` or one-hot ``[B, n]``."""
    if not action.is_floating_point() and action.shape in (logits.shape[:1], (len(logits), 1)):
        return action.reshape(-1).long()
    if action.shape == logits.shape and ((action == 1).sum(1) == 1).all() and (action.sum(1) == 1).all():
        return action.long().argmax(1)
    raise ValueError(
        f"FMAL needs one discrete action per sample: integers [{len(logits)}] or one-hot "
        f"{list(logits.shape)}, not {action.dtype} {list(action.shape)}. Discretise continuous actions."
    )


def at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def direction(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Each map flattened and scaled to unit L2 norm, and whether it is all zero."""
    flat = at_least_float32(maps).flatten(1)
    norm = torch.linalg.vector_norm(flat, dim=1, keepdim=True)
    blank = norm == 0
    return flat / norm.masked_fill(blank, 1), blank.squeeze(1)
