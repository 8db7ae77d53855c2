import ctypes
import platform
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict

from fmal_torchrl.core.frames import on_cpu
from fmal_torchrl.training.hardware import Hardware, keep_freed_memory


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_gpu_that_is_counted_but_cannot_be_used_stops_the_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)  # As under a driver that is too old.
    for device in ("auto", "cuda", "cuda:1"):
        with pytest.raises(ValueError, match="has a GPU.*device=cpu"):
            Hardware.choose(device)
    assert Hardware.choose("cpu").device.type == "cpu"


def test_the_chosen_gpu_becomes_the_current_one(monkeypatch):
    chosen, ones = [], torch.ones
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch, "ones", lambda size, device: ones(size))
    assert [str(Hardware.choose("CUDA:1", "float32").device)] == chosen == ["cuda:1"]


def test_a_copy_to_the_cpu_waits_for_its_end(monkeypatch):
    monkeypatch.setattr(TensorDict, "to", lambda batch, device, **options: options)
    assert on_cpu(TensorDict()) == {"non_blocking": False}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc")
def test_an_old_glibc_reuses_large_blocks_too(monkeypatch):
    taken = {}

    def mallopt(option, value):
        if accepted := option != -3 or value <= 32 << 20:
            taken[option] = value
        return int(accepted)

    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=mallopt))
    keep_freed_memory()
    assert taken == {-4: 0, -1: 1 << 30}


def test_bf16_is_not_chosen_where_onednn_is_held_to_avx2(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    for supported, precision in ((True, torch.bfloat16), (False, torch.float32)):
        monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda answer=supported: answer)
        assert Hardware.choose("cpu").precision == precision
