"""Muon (Jordan et al., 2024), with Adam for the parameters that it does not suit."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
# Muon's updates are scaled to this root mean square, which is about that of Adam's, so that their rates compare.
_UPDATE_SIZE = 0.2


class MuonAndAdam(torch.optim.Adam):
    """Muon steps ``matrices``, which are among the ``parameters``, and Adam steps the rest.

    ``torch.optim.Muon`` always computes in bf16, which on a CPU without it takes as long as the rest of an update.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        matrices: Iterable[Tensor],
        precision: torch.dtype = torch.float32,
        **of_adam: Any,
    ) -> None:
        super().__init__(parameters, fused=True, decoupled_weight_decay=True, **of_adam)
        self._momenta, self._precision = {weight: torch.zeros_like(weight) for weight in matrices}, precision

    @property
    def muon_lr(self) -> float:
        return self.param_groups[0]["lr"]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for weight, momentum in self._momenta.items():
            if weight.grad is not None:
                ahead = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM).flatten(1)
                size = _UPDATE_SIZE * max(ahead.shape) ** 0.5
                if decay := self.defaults["weight_decay"]:
                    weight.mul_(1 - self.muon_lr * decay)
                weight.sub_(_orthogonalised(ahead, self._precision).reshape(weight.shape), alpha=self.muon_lr * size)
                weight.grad = None  # So Adam passes it over.
        super().step()


def _orthogonalised(matrix: Tensor, precision: torch.dtype) -> Tensor:
    """``matrix`` with its singular values brought near one, by five rounds of Muon's odd polynomial."""
    if len(matrix) > matrix.shape[1]:  # The square is then of the shorter side.
        return _orthogonalised(matrix.T, precision).T
    matrix = (matrix / matrix.norm().clamp(min=1e-7)).to(precision)
    for _ in range(5):
        square = matrix @ matrix.T
        matrix = matrix.addmm(square.addmm(square, square, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
