"""TaskMemory used as TorchRL uses any replay buffer."""

import copy
import pickle

import pytest
import torch
from torchrl.checkpoint import Checkpoint
from torchrl.data import ReplayBufferEnsemble
from toys import make_actor, random_states

from fmal_torchrl import TaskMemory
from fmal_torchrl.memory import coverage


@pytest.fixture(params=[0, 200], ids=["exact", "compressed"])
def memory(request):
    memory, actor = TaskMemory(8, frame_bytes=request.param), make_actor()
    memory.add_task(actor, random_states(2), "few")
    memory.add_task(actor, random_states(8), "many")
    return memory


def test_every_way_to_assign_is_kept(memory):
    expected = memory[:].clone()
    memory[:] = memory[:]
    assert (memory[:] == expected).all()
    memory[3] = expected[3] = memory[4].clone()
    memory[torch.tensor([0, 9])] = memory[torch.tensor([0, 9])].set("action", torch.tensor([2, 2]))
    expected["action"][[0, 9]] = 2
    memory["logits"] = expected["logits"] = torch.ones(10, 4)
    for each in (memory, expected):
        each.set_at_("logits", torch.zeros(4), 5)
        each.update_({"attention_map": torch.ones_like(expected["attention_map"])})
    assert (memory[:].exclude("pixels") == expected.exclude("pixels")).all()
    errors = (memory["pixels"].float() - expected["pixels"]).abs().flatten(1).mean(1)
    assert errors[3] <= 10 * bool(memory.frame_bytes) and errors.count_nonzero() <= 1
    assert (copy.deepcopy(memory)[:] == memory[:]).all()


def test_an_assignment_that_cannot_be_kept_is_refused_whole(memory):
    before = memory[:].clone()
    with pytest.raises(ValueError, match="another task"):
        memory[0] = memory[9]
    with pytest.raises(KeyError, match="td_error"):
        memory[0] = memory[1].set("td_error", torch.tensor(1.0))
    with pytest.raises(ValueError, match="uint8"):
        memory["pixels"] = memory["pixels"] / 255
    assert (memory[:] == before).all()


def test_return_info_names_the_rows(memory):
    batch, info = memory.sample(6, return_info=True)
    assert (batch.exclude("index") == memory[info["index"]]).all()
    assert len(memory) == 10


def test_an_ensemble_follows_the_memory_and_draws_its_tasks_evenly(memory):
    ensemble = ReplayBufferEnsemble(memory, copy.deepcopy(memory), sample_from_all=True)
    memory.add_task(make_actor(), random_states(1), "later")
    first, second = ensemble.sample(24)
    assert (first["task"].bincount().tolist(), second["task"].bincount().tolist()) == ([4, 4, 4], [6, 6])
    assert first["pixels"].shape == (12, 3, 12, 10)


@pytest.mark.parametrize("way", ["checkpoint", "dumps", "save", "pickle"])
def test_it_comes_back_whole(memory, tmp_path, way):
    restored = TaskMemory()
    if way == "checkpoint":
        Checkpoint(replay_buffer=memory).save(tmp_path / "new")
        Checkpoint(replay_buffer=restored).load(tmp_path / "new")
    elif way == "pickle":
        restored = pickle.loads(pickle.dumps(memory))
    else:
        getattr(memory, way)(tmp_path)
        restored.loads(tmp_path)
    assert restored.sizes == memory.sizes
    assert (restored.sample(16) == memory.sample(16)).all()


def test_coverage_chooses_at_any_size(monkeypatch):
    assert all(coverage.candidates_for(count) >= 2 * count for count in (1, 4096, 8192, 10**5))
    monkeypatch.setattr(coverage, "_BLOCK", 32)
    states = random_states(1).expand(96).clone()
    rare = torch.arange(0, 96, 8)
    states[rare] = random_states(12)
    chosen = coverage.covering_states(make_actor(), states.set("row", torch.arange(96)), 16)["row"]
    assert len(chosen) == 16
    assert set(rare.tolist()) <= set(chosen[:15].tolist())
