import random

import numpy as np
import pytest
import torch

from fmal_torchrl.training.checkpoints import Checkpoints


def random_state(rng, depth=3):
    leaves = [None, True, 3, -0.5, "tensor", torch.randn(2, 3).T, torch.tensor(1), torch.zeros(0), torch.ones(2).half()]
    if not depth:
        return rng.choice(leaves)
    items = [random_state(rng, rng.randrange(depth)) for _ in range(rng.randrange(4))]
    return rng.choice([items, tuple(items), dict(zip([0, "0", None, "tensor"], items, strict=False))])


def test_any_nested_state_comes_back_with_its_types(tmp_path):
    rng, checkpoints = random.Random(0), Checkpoints(tmp_path)
    for _ in range(30):
        checkpoints.offer(state := {"all": random_state(rng)})
        assert repr(checkpoints.load()) == repr(state)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "000029.safetensors",
        "000030.safetensors",
    ]
    with pytest.raises(ValueError, match=r"ndarray at state\.mine"):
        checkpoints.offer({"mine": np.zeros(1)})


def test_between_intervals_a_state_waits_for_a_flush(tmp_path):
    checkpoints = Checkpoints(tmp_path, 3600)
    checkpoints.offer({"step": 1})
    assert checkpoints.load() is None
    checkpoints.flush()
    assert checkpoints.load() == {"step": 1}


def test_damage_to_any_byte_falls_back_or_changes_nothing(tmp_path, capsys):
    checkpoints, newest = Checkpoints(tmp_path), tmp_path / "checkpoints/000002.safetensors"
    checkpoints.offer({"step": 1})
    checkpoints.offer(state := {"step": 2, "weights": torch.arange(4.0)})
    content = newest.read_bytes()
    for place in range(len(content)):
        for damaged in (content[:place], content[:place] + bytes([content[place] ^ 64]) + content[place + 1 :]):
            newest.write_bytes(damaged)
            loaded = checkpoints.load()
            assert ("Falling back" in capsys.readouterr().err) == (loaded == {"step": 1})
            assert repr(loaded) in (repr(state), "{'step': 1}")
    newest.with_stem("000001").write_bytes(b"")
    with pytest.raises(ValueError, match="No checkpoint is intact"):
        checkpoints.load()
