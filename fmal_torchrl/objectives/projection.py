"""GEM's and A-GEM's change to a gradient."""

import torch
from torch import Tensor


def projected_gradient(gradient: Tensor, constraints: Tensor, margin: float = 0.0) -> Tensor:
    """``g + G^T v``, for the ``v >= margin`` that makes it shortest, if ``g`` opposes any row of ``G``; else ``g``.

    Without a margin, this is the nearest gradient that opposes none (Lopez-Paz and Ranzato, 2017).

    Args:
        gradient: ``g``, of shape ``[P]``.
        constraints: ``G``, the gradients ``[K, P]`` of the losses that must not rise.
        margin: the least multiplier.
    """
    from scipy.optimize import nnls  # It is slow to load.

    if not (constraints @ gradient < 0).any():
        return gradient
    vectors = torch.cat([constraints, (gradient + margin * constraints.sum(0))[None]]).double()
    lengths = vectors.norm(dim=1, keepdim=True).clamp(min=1e-300)
    # The same directions in K + 1 dimensions, where the dual problem is a small one of least squares.
    values, axes = torch.linalg.eigh(((units := vectors / lengths) @ units.T).cpu())
    small = (axes * values.clamp(min=0).sqrt()).numpy()
    multipliers = torch.from_numpy(nnls(small[:-1].T, -small[-1])[0]).to(units.device)
    return (lengths[-1] * (units[-1] + multipliers @ units[:-1])).to(gradient.dtype)
