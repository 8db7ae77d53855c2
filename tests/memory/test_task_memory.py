import copy
import pickle
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer
from toys import ClockEnv, FunctionalNet, filled_memory, level_and_time, make_actor, random_states, tiny_net

from fmal_torchrl import FeatureAttentionLoss, TaskMemory
from fmal_torchrl.core.files import write_tensors
from fmal_torchrl.core.frames import pack_frames, unpack_frames
from fmal_torchrl.memory.packing import unpack_network
from fmal_torchrl.memory.recording import _draw_round
from fmal_torchrl.objectives.actor import actor_logits


def test_rows_and_bytes():
    actor, memory = make_actor(), TaskMemory(20)
    stream = torch.get_rng_state()
    memory.record(actor, ClockEnv([30, 30]), "a", episodes=2)
    assert torch.get_rng_state().equal(stream)
    assert isinstance(memory, TensorDictReplayBuffer)
    assert len(memory) == 20
    rows = memory[:]
    assert rows["pixels"].dtype == torch.uint8
    torch.testing.assert_close(rows["logits"], actor(TensorDict(pixels=rows["pixels"] / 255))["logits"])
    assert len(rows["action"].unique()) > 1
    assert memory.nbytes == 20 * (3 * 12 * 10 + 8 + 8 * 6 * 4 + 4 * 4 + 8 + 2 * 3 * 4)


def test_levels_get_equal_shares_however_long_or_frequent():
    memory = TaskMemory(total=120)
    memory.record(make_actor(), ClockEnv([200, 200, 200, 200, 25, 60], levels=[0, 0, 0, 0, 1, 2]), "a", episodes=12)
    assert level_and_time(memory[:])[0].bincount().tolist() == [40, 40, 40]
    memory.add_task(make_actor(), random_states(3), "b")
    assert level_and_time(memory[:60])[0].bincount().tolist() == [20, 20, 20]


def test_states_cover_whole_episodes_evenly():
    memory = TaskMemory(800)
    memory.record(make_actor(), ClockEnv([200] * 64), "a", episodes=64)
    quarters = (level_and_time(memory[:])[1] // 50).bincount()
    assert len(quarters) == 4
    assert (quarters - 200).abs().max() < 45  # 3.7 standard deviations


def test_short_episodes_are_played_until_the_budget_is_met():
    memory = TaskMemory(30)
    memory.record(make_actor(), ClockEnv([1, 3]), "a", episodes=2)
    assert memory.sizes == {"a": 30}


@pytest.mark.parametrize("seed", range(5))
def test_tasks_are_sampled_evenly_whatever_their_sizes(seed):
    torch.manual_seed(seed)
    sizes = dict(enumerate(torch.randint(1, 20, (3 + seed,)).tolist()))
    memory = filled_memory(make_actor(), sizes)
    counts = memory.sample(50 + seed)["task"].bincount()
    assert len(counts) == len(sizes)
    assert counts.max() - counts.min() <= 1
    assert {memory.sample(1)["task"].item() for _ in range(100)} == set(sizes)
    batch = memory.sample(2000, exclude=0)
    assert batch["index"].unique().tolist() == list(range(sizes[0], len(memory)))
    assert batch["pixels"].equal(memory[batch["index"]]["pixels"])


def test_a_round_of_short_episodes_keeps_no_empty_slots():
    reservoir, offer = _draw_round(make_actor(), ClockEnv([2, 3]), 1000)
    assert len(reservoir) == 5
    assert (reservoir[offer["row"]]["pixels"][:, 1, 0, 0] * 255).round().tolist() == [0, 1, 0, 1, 2]


def test_a_total_budget_is_shared_and_never_drops_a_task():
    actor, memory, env = make_actor(), TaskMemory(total=3), ClockEnv([5])
    for task, expected in zip("abc", ([3], [1, 1], [1, 1, 1]), strict=True):
        memory.record(actor, env, task, episodes=1)
        assert list(memory.sizes.values()) == expected
    with pytest.raises(ValueError, match="cannot keep 4 tasks"):
        memory.record(actor, env, "d")
    with pytest.raises(TypeError, match="whole tasks"):
        memory.extend(memory[:])
    assert memory.tasks == ["a", "b", "c"]


def test_recording_a_task_again_replaces_only_that_task():
    actor = make_actor()
    memory = filled_memory(actor, {"a": 4, "b": 4})
    other, new = memory[4:].clone(), random_states(2)
    memory.add_task(actor, new, "a")
    assert memory.sizes == {"a": 2, "b": 4}
    assert (memory[:2]["pixels"] / 255).equal(new["pixels"])
    assert (memory[2:] == other).all()


def test_running_an_actor_on_the_rows_does_not_overwrite_them():
    memory = filled_memory(make_actor(), {"a": 4})
    before = memory[:].clone()
    make_actor()(memory[:].set("pixels", torch.rand(4, 3, 12, 10)))
    assert (memory[:] == before).all()


def test_a_refused_task_leaves_the_memory_as_it_was():
    memory = filled_memory(make_actor(), {"a": 4})
    with pytest.raises(ValueError, match="same observations, actions and network"):
        memory.add_task(make_actor(FunctionalNet()), random_states(2), "b")
    with pytest.raises(ValueError, match="1 to 4 states"):
        memory.add_task(make_actor(), random_states(5), "b")
    assert memory.sizes == {"a": 4}


@pytest.mark.parametrize(("scale", "shift", "tolerance"), [(255, 0, 0), (1, 0, 0), (50, -2, 0.011)])
def test_float_images_are_stored_as_bytes(scale, shift, tolerance):
    states = TensorDict(
        pixels=torch.randint(256, (4, 3, 9, 9)) / scale + shift, speed=torch.randn(4, 2), batch_size=[4]
    )
    packed = pack_frames(states)
    assert packed["pixels"].dtype == torch.uint8
    assert (unpack_frames(packed) - states).abs().max(reduce=True) <= tolerance


def test_each_channel_keeps_its_own_range_and_other_inputs_are_left_alone():
    ranges = torch.tensor([0.005, 1, 1000])[:, None, None]
    states = TensorDict(pixels=torch.rand(4, 3, 9, 9) * ranges, objects=torch.randn(4, 5, 6), batch_size=[4])
    restored = unpack_frames(pack_frames(states))
    assert ((restored["pixels"] - states["pixels"]).abs() <= ranges / 509).all()
    assert restored["objects"].equal(states["objects"])


def test_normalised_images_still_give_no_loss():
    actor, memory, states = make_actor(), TaskMemory(), random_states(4)
    memory.add_task(actor, states.set("pixels", torch.randn_like(states["pixels"])), "a")
    assert FeatureAttentionLoss(actor)(memory.sample(4))["fam_distance"] < 1e-4


@pytest.mark.parametrize("sizes", [{"é/1": 3, 7: 2}, {}])
def test_save_and_load_without_pickle(tmp_path, monkeypatch, sizes):
    memory = filled_memory(make_actor(), sizes) if sizes else TaskMemory(total=5)
    for name in ("dump", "dumps", "load", "loads"):
        monkeypatch.setattr(pickle, name, None)
    memory.dumps(tmp_path / "my memory")
    for loaded in (TaskMemory().load(tmp_path / "my memory"), copy.deepcopy(memory)):
        assert (loaded.sizes, loaded.per_task, loaded.total) == (sizes, memory.per_task, memory.total)
        assert len(loaded) == len(memory)
        if sizes:
            assert (loaded.sample(9) == copy.deepcopy(memory).sample(9)).all()
    assert [path.name for path in tmp_path.iterdir()] == ["my memory"]


def test_format_1_opens():
    memory = TaskMemory().load(Path(__file__).parents[1] / "data/format_1")
    assert memory.sizes == {"first": 3, 2: 2}
    assert memory[:]["task"].tolist() == [0, 0, 0, 1, 1]
    assert level_and_time(memory[3:])[1].sort().values.tolist() == [0, 1]
    assert memory.sample(4)["attention_map"].shape == (4, 8, 6)


def test_format_2_opens_and_is_saved_whole(tmp_path):
    TaskMemory().load(Path(__file__).parents[1] / "data/format_2").save(tmp_path)
    memory = TaskMemory().load(tmp_path)
    assert (memory.sizes, memory.frame_bytes, memory.selection) == ({"first": 3, 2: 2}, 128, "coverage")
    # Its frames are of one grey each: 0, 40 and 80 for the first task, then 0 and 40.
    assert memory["pixels"].float().mean((1, 2, 3)).tolist() == pytest.approx([0, 40, 80, 0, 40], abs=2)
    assert memory.sample(4)["attention_map"].shape == (4, 4, 4)
    teacher = unpack_network(memory.packed_networks[2], make_actor(tiny_net()))
    torch.testing.assert_close(actor_logits(teacher, memory[3:], "logits"), memory[3:]["logits"], atol=0.03, rtol=0)


def test_coverage_keeps_one_state_of_each_kind_however_rare():
    class Stuck(ClockEnv):
        def _observe(self):  # Four kinds of frame, of which the last fills nine tenths of an episode.
            observed = super()._observe()
            observed["pixels"][:, 1] = (self.time // 2).clamp(max=3)[:, None, None] * 80 / 255
            return observed

    actor, memory = make_actor(), TaskMemory(total=8, selection="Coverage")
    stream = torch.get_rng_state()
    for task in "ab":  # The second halves the first, which must leave its best states.
        memory.record(actor, Stuck([64, 64], levels=[0, 0]), task, episodes=2)
    assert torch.get_rng_state().equal(stream)
    assert sorted(level_and_time(memory[:4])[1].tolist()) == [0, 80, 160, 240]


def test_other_files_are_refused(tmp_path):
    filled_memory(make_actor(), {"a": 2}).save(tmp_path / "cut")
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:-10])
    write_tensors(tmp_path / "policy", "policy", 1, {})
    write_tensors(tmp_path / "newer", "memory", 99, {})
    for name, message in [("cut", "damaged"), ("policy", "not a memory"), ("newer", "upgrade")]:
        with pytest.raises(ValueError, match=message):
            TaskMemory().load(tmp_path / name)


def test_bad_arguments():
    for arguments in ({"per_task": 0}, {"total": 1.5}, {"per_task": 1, "total": 1}):
        with pytest.raises(ValueError, match="per_task|total"):
            TaskMemory(**arguments)
    with pytest.raises(ValueError, match="memory.record"):
        TaskMemory().sample(1)
