"""Device, precision, kernels and chunk size for the machine at hand."""

import ctypes
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.core.spaces import Spaces
from fmal_torchrl.methods.names import is_built_in
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.models.cnns import NETWORKS, Network
from fmal_torchrl.models.onednn import gains_from_onednn

_FIRST_GPU = Path("/dev/nvidia0")
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: torch.dtype
    compile: str = "none"

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto", compile: str = "none") -> Hardware:
        chosen = _usable_device(device)
        use_bf16 = _has_fast_bf16(chosen) if precision == "auto" else precision in ("bf16", "bfloat16")
        return cls(chosen, torch.bfloat16 if use_bf16 else torch.float32, compile)

    def announcement(self, engine: str | None) -> str:
        name = f"{self.device} ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else "cpu"
        precision = str(self.precision).removeprefix("torch.")
        procgen = f" and engine={engine}" if engine else ""
        return f"Running on {name} in {precision}, with threads={torch.get_num_threads()}{procgen}."

    def fastest(self, agent: Agent) -> Agent:
        """Move ``agent`` to this device and its fastest kernels. See :class:`Cnn` for what those rule out."""
        agent.cnn.on_onednn = self.can_use_onednn(agent.to(self.device))
        return agent

    def placed(self, agent: Agent, method: str) -> Agent:
        """``agent`` as a run of this method computes. A user's method may look inside the CNN."""
        agent.compute_in(self.precision)
        return self.fastest(agent) if is_built_in(method) else agent.to(self.device)

    def can_use_onednn(self, agent: Agent) -> bool:
        has_kernels = self.precision == torch.float32 or _has_fast_bf16(self.device)
        suits = self.device.type == "cpu" and torch.backends.mkldnn.is_available() and self.compile == "none"
        return suits and has_kernels and gains_from_onednn(agent.cnn, agent.spaces.frame)

    def compiled(self, *losses: Any) -> tuple[Any, ...]:
        """One task's losses as they are to run."""
        if self.compile == "none":
            return losses
        torch.compiler.reset()  # Earlier tasks' graphs would count towards the limit of recompilations.
        return tuple(torch.compile(loss, mode=self.compile) for loss in losses)

    def chunk_size(self, network: str) -> int:
        """Frames per pass through the network: on a CPU, few enough for the activations to stay in cache."""
        if self.compile == "reduce-overhead":
            return sys.maxsize  # A second replay of a CUDA graph would overwrite the gradients of the first.
        if self.device.type == "cuda":
            return 8192
        return NETWORKS.get(network, Network).chunk_size


def ram_needed(config: RunConfig, spaces: Spaces, stores: bool = True) -> int:
    """A run's peak: the process, two rollouts, and the memory with the exact frames that it is chosen from."""
    memory = 7 * config.memory.budget * spaces.frame_bytes // (config.memory.frame_bytes or spaces.frame_bytes)
    return 2 * 10**9 + 2 * config.ppo.rollout_size * spaces.frame_bytes + memory * stores


def require_ram(config: RunConfig, spaces: Spaces, stores: bool) -> None:
    installed = psutil.virtual_memory().total
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        installed = min(installed, int(limit))
    if (needed := ram_needed(config, spaces, stores)) > installed:
        raise ValueError(
            f"memory.budget={config.memory.budget / 1e9:g}GB and rollouts of {config.ppo.rollout_size:,} steps need up "
            f"to {needed / 1e9:.1f} GB of RAM, and this machine has {installed / 1e9:.1f} GB. Lower one of them."
        )


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. It otherwise returns each to the system and faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mmap_count = -1, -3, -4
        libc = ctypes.CDLL("libc.so.6")
        if not libc.mallopt(mmap_threshold, 64 << 20):  # Up to 2.34, it refuses more than 32 MB.
            libc.mallopt(mmap_count, 0)
        libc.mallopt(trim_threshold, 1 << 30)


def _usable_device(typed: str) -> torch.device:
    """A GPU that is there but fails is an error, since the CPU would silently take many times as long."""
    # Unlike is_available(), this counts GPUs whose driver is too old. A torch without CUDA counts none.
    gpus = torch.cuda.device_count()
    if not torch.version.cuda and _FIRST_GPU.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        gpus = 1
    name = {"auto": "cuda:0" if gpus else "cpu", "cuda": "cuda:0"}.get(typed.lower(), typed.lower())
    if name not in (available := ["cpu", *(f"cuda:{index}" for index in range(gpus))]):
        raise ValueError(f"This machine has no device {typed!r}. Choose from: auto, {', '.join(available)}.")
    if name != "cpu":
        try:
            torch.cuda.set_device(name)  # Pinned memory, streams and waits all go by the current device.
            torch.ones(1, device=name).add_(1).item()
        except (RuntimeError, AssertionError, AttributeError) as error:
            raise ValueError(
                f"This machine has a GPU, but torch {torch.__version__} cannot use it: {str(error).splitlines()[0]} "
                "Update the driver or install a torch that fits it, or pass device=cpu."
            ) from error
    return torch.device(name)


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    has_instructions = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return bool(has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported())  # oneDNN may be held to fewer.
