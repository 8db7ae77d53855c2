"""Device, precision, kernels and chunk size for the machine at hand."""

import ctypes
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from fmal_torchrl.config import EXACT_FRAME_BYTES, MemoryConfig
from fmal_torchrl.models.networks import Agent

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: torch.dtype
    compile: str = "none"

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto", compile: str = "none") -> Hardware:
        name = device.lower()
        if name == "auto":
            name = "cuda" if torch.cuda.is_available() else "cpu"
        available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        if (name := re.sub("^cuda$", "cuda:0", name)) not in available:
            raise ValueError(f"This machine has no device {device!r}. Choose from: auto, {', '.join(available)}.")
        chosen = torch.device(name)
        use_bf16 = _has_fast_bf16(chosen) if precision == "auto" else precision in ("bf16", "bfloat16")
        return cls(chosen, torch.bfloat16 if use_bf16 else torch.float32, compile)

    def fastest(self, agent: Agent) -> Agent:
        """Move ``agent`` to this device and its fastest kernels. See :class:`Cnn` for what those rule out."""
        has_kernels = self.precision == torch.float32 or _has_fast_bf16(self.device)
        suits = agent.network == "impala" and self.device.type == "cpu" and torch.backends.mkldnn.is_available()
        agent.cnn.on_onednn = suits and has_kernels and self.compile == "none"
        return agent.to(self.device)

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
        return 256 if network == "impala" else 512


def ram_needed(memory: MemoryConfig) -> int:
    """A run's peak: the process itself, and the memory with the exact frames that it is chosen from."""
    return 2 * 10**9 + 7 * memory.budget * EXACT_FRAME_BYTES // memory.bytes_per_frame


def require_ram(memory: MemoryConfig) -> None:
    installed = psutil.virtual_memory().total
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        installed = min(installed, int(limit))
    if (needed := ram_needed(memory)) > installed:
        raise ValueError(
            f"memory.budget={memory.budget / 1e9:g}GB needs up to {needed / 1e9:.1f} GB of RAM while states are "
            f"recorded and saved, and this machine has {installed / 1e9:.1f} GB. Lower the budget."
        )


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. It otherwise returns each to the system and faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(mmap_threshold, 64 << 20)
        libc.mallopt(trim_threshold, 1 << 30)


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
