"""Telling from one frame which task it is of, without keeping any frames.

Fixed random filters describe a frame, and each task is a Gaussian over those descriptions. So a new task changes
nothing that is kept of the old ones.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fmal_torchrl.core.modules import plain_modes

_FILTERS = 64
_TRAITS = 2 * _FILTERS
# A little of all tasks' covariance keeps a level that is unlike a task's own from going to a broader task.
_POOLED_SHARE, _FLOOR = 0.03, 1e-4
_CHUNK = 128
_IDENTITY = torch.eye(_TRAITS, dtype=torch.float64, device="cpu")

type Summary = dict[str, Tensor]


def blank_summary(frames: Tensor) -> Summary:
    """Filters that suit frames ``[B, C, H, W]`` like these, and no task."""
    frames, generator, channels = frames.float().cpu(), torch.Generator().manual_seed(0), frames.shape[1]
    centre = frames.mean((0, 2, 3))[:, None, None]
    filters = torch.randn(_FILTERS, channels + 2, 2, 2, generator=generator) / (4 * channels) ** 0.5
    filters[:, channels:] /= 2  # These read the coordinates, so that it also counts where a thing is.
    return {
        "centre": centre,
        "spread": (frames - centre).std(correction=0).clamp(min=1e-3),
        "filters": filters,
        "offsets": 0.4 * torch.randn(_FILTERS, generator=generator),
        "means": torch.zeros(0, _TRAITS),
        "factors": torch.zeros(0, _TRAITS * (_TRAITS + 1) // 2, dtype=torch.bfloat16),
    }


def with_task(summary: Summary, index: int, frames: Tensor) -> Summary:
    """The summary with the task at ``index`` added or replaced."""
    traits = _traits(summary, frames).double()
    # Unlike the covariance itself, its factor stays a valid one when it is rounded.
    factor = torch.linalg.cholesky(traits.T.cov(correction=0) + 1e-10 * (1 + traits.square().mean()) * _IDENTITY)
    rows = {"means": traits.mean(0).float(), "factors": factor[*torch.tril_indices(_TRAITS, _TRAITS)].bfloat16()}
    return summary | {
        key: torch.cat([summary[key][:index], row[None], summary[key][index + 1 :]]) for key, row in rows.items()
    }


class Router(nn.Module):
    """Maps frames ``[B, C, H, W]`` to the index of the likeliest task. Its ``state_dict()`` is its summary."""

    means: Tensor
    factors: Tensor
    whitening: Tensor
    log_volumes: Tensor

    def __init__(self, summary: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, values in summary.items():
            self.register_buffer(name, values.clone())
        self._derive()
        self.register_load_state_dict_post_hook(Router._derive)

    def _derive(self, *_: object) -> None:
        factors = torch.zeros(len(self.means), _TRAITS, _TRAITS).double()
        factors[:, *torch.tril_indices(_TRAITS, _TRAITS)] = self.factors.cpu().double()
        own = factors @ factors.mT
        pooled = own.mean(0)
        lower = torch.linalg.cholesky(own.lerp(pooled, _POOLED_SHARE) + _FLOOR * pooled.diag().mean() * _IDENTITY)
        log_volumes = lower.diagonal(dim1=1, dim2=2).log().sum(1)
        for name, values in {"whitening": lower.inverse().mT, "log_volumes": log_volumes}.items():
            self.register_buffer(name, values.to(self.means), persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        with plain_modes(self.means.device):
            whitened = (_traits(dict(self.named_buffers()), frames) - self.means[:, None]) @ self.whitening
            return (whitened.square().sum(2).T / 2 + self.log_volumes).argmin(1)


@torch.no_grad()
def _traits(summary: Mapping[str, Tensor], frames: Tensor) -> Tensor:
    """Of each filter, the root of its mean response and its largest one."""
    filters, size = summary["filters"], frames.shape[2:]
    where = torch.stack(torch.meshgrid(*(torch.linspace(-1, 1, length) for length in size), indexing="ij")).to(filters)

    def described(chunk: Tensor) -> Tensor:
        scaled = (chunk.to(filters) - summary["centre"]) / summary["spread"]
        inputs = torch.cat([scaled, where.expand(len(chunk), -1, -1, -1)], 1)
        responses = F.conv2d(inputs, filters, summary["offsets"], 2, [length % 2 for length in size]).relu_()
        return torch.cat([responses.mean((2, 3)).sqrt(), responses.amax((2, 3))], 1)

    return torch.cat([described(chunk) for chunk in frames.split(_CHUNK)])
