"""Muon (Jordan et al., 2024), with Adam for the parameters that it does not suit."""

from collections.abc import Iterable

import torch
from torch import Tensor

# Muon's updates are scaled to this root mean square, which is about that of Adam's, so that their rates compare.
_UPDATE_SIZE = 0.2
# A dead unit's momentum decays until its products are subnormal, and Intel's cores multiply those many times slower.
# This share of a matrix's norm is below float32's rounding, and its fourth power is still a normal number.
_NEGLIGIBLE = 1e-9


class MuonAndAdam(torch.optim.Adam):
    """Muon steps ``matrices``, which are among the ``parameters``, and Adam steps the rest.

    ``torch.optim.Muon`` always computes in bf16, which on a CPU without it takes as long as the rest of an update.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        matrices: Iterable[Tensor] = (),
        *,
        lr: float,
        muon_lr: float = 0.0,
        momentum: float = 0.9,
        muon_decay: float = 0.0,
        eps: float = 1e-8,
        precision: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(parameters, lr=lr, eps=eps, fused=True)
        self._momenta = {weight: torch.zeros_like(weight) for weight in matrices}
        self._rates, self._momentum, self._decay, self._precision = (lr, muon_lr), momentum, muon_decay, precision
        self.scale_rates(1)

    def scale_rates(self, share: float) -> None:
        """Set both rates to this share of the first ones."""
        adam_lr, self._muon_lr = (share * rate for rate in self._rates)
        for group in self.param_groups:
            group["lr"] = adam_lr

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for weight, momentum in self._momenta.items():
            if weight.grad is not None:
                ahead = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - self._momentum), self._momentum).flatten(1)
                size = _UPDATE_SIZE * max(ahead.shape) ** 0.5
                if self._decay:
                    weight.mul_(1 - self._muon_lr * self._decay)
                weight.sub_(_orthogonalised(ahead, self._precision).reshape(weight.shape), alpha=self._muon_lr * size)
                weight.grad = None  # So Adam passes it over.
        super().step()


def _orthogonalised(matrix: Tensor, precision: torch.dtype) -> Tensor:
    """``matrix`` with its singular values brought near one, by five rounds of Muon's odd polynomial."""
    if len(matrix) > matrix.shape[1]:  # The square is then of the shorter side.
        return _orthogonalised(matrix.T, precision).T
    matrix = (matrix / matrix.norm().clamp(min=1e-7)).hardshrink(_NEGLIGIBLE).to(precision)
    for _ in range(5):
        square = matrix @ matrix.T
        matrix = matrix.addmm(square.addmm(square, square, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
