import io

import pytest
import torch
from PIL import Image
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from toys import SHAPE, ClockEnv, convnet, make_actor, random_states

from fmal_torchrl import FeatureAttentionLoss, FeatureMatchingLoss, TaskMemory
from fmal_torchrl.envs import make_procgen
from fmal_torchrl.memory import compression
from fmal_torchrl.memory.compression import compress_frames, decompress_frames


def error(frames, frame_bytes):
    compressed = compress_frames(TensorDict(pixels=frames, batch_size=[len(frames)]), frame_bytes)
    assert compressed.bytes() == len(frames) * frame_bytes
    return (decompress_frames(compressed)["pixels"].float() - frames).square().mean().sqrt()


def test_procgen_frames_come_back_closer_with_more_bytes():
    frames = make_procgen("ninja", num_envs=6).reset()["pixels"]
    coarse, middling, fine = (error(frames, frame_bytes) for frame_bytes in (100, 384, 2000))
    assert fine < middling < coarse < frames.float().std(0).mean()
    assert middling < frames.float().std() / 2


def test_colours_that_webp_would_blur_are_kept_and_no_frame_is_worse_for_it(monkeypatch):
    frames = torch.cat([make_procgen(game).reset()["pixels"] for game in ("starpilot", "fruitbot", "coinrun")])
    sizes = (384, 600, 2000)
    kept = torch.tensor([[error(frame[None], size) for frame in frames] for size in sizes])
    monkeypatch.setattr(compression, "LEAST_FOR_AVIF", 10**6)
    in_webp = torch.tensor([[error(frame[None], size) for frame in frames] for size in sizes])
    assert kept[0].equal(in_webp[0])
    assert (kept <= in_webp).all()
    assert (kept[2] < 0.85 * in_webp[2]).all()


@pytest.mark.parametrize("game", ["starpilot", "coinrun"])
def test_a_frame_gets_the_best_quality_that_fits_from_few_encodings(game):
    image = Image.fromarray(make_procgen(game).reset()["pixels"][0].permute(1, 2, 0).numpy())
    files = {quality: compression._avif(image, quality) for quality in range(100, 20, -4)}
    written, rooms = [], range(700, 5000, 100)

    def write(_, quality):
        written.append(quality)
        return files[quality]

    for room in rooms:
        best = next(file for file in files.values() if len(file) <= room)
        assert compression._best(image, write, list(files), room) == best
    assert len(written) < 3.5 * len(rooms)  # A bisection takes more than four.


def test_an_avif_file_opens_after_any_padding():
    stripes = torch.eye(3).byte().repeat(1, 4)[None, :, None].expand(1, 3, 8, 12) * 255
    code = compress_frames(TensorDict(pixels=stripes, batch_size=[1]), 2000)["webp", "pixels"]
    assert Image.open(io.BytesIO(code[0, 4:].numpy().tobytes())).format == "AVIF"
    length = int(code[0].nonzero().max()) + 1
    for padding in range(17):
        padded = TensorDict({("webp", "pixels"): code[:, : length + padding]}, [1])
        assert (decompress_frames(padded)["pixels"].float() - stripes).abs().max() < 4


@pytest.mark.parametrize("frame_bytes", [100, 600])
@pytest.mark.parametrize("seed", range(4))
def test_any_frame_fits_and_keeps_its_shape(seed, frame_bytes):
    torch.manual_seed(seed)
    height, width = torch.randint(1, 200, (2,)).tolist()
    noise = 255 * torch.randint(2, (2, 3, height, width), dtype=torch.uint8)
    assert error(noise, frame_bytes) < 255


def test_a_code_is_a_webp_file_after_its_size():
    frames = torch.zeros(1, 3, 20, 30, dtype=torch.uint8).index_fill(1, torch.tensor([0]), 200)
    code = compress_frames(TensorDict(pixels=frames, batch_size=[1]), 200)["webp", "pixels"][0]
    image = Image.open(io.BytesIO(code[4:].numpy().tobytes()))
    assert image.size == (30, 20)
    assert image.getpixel((5, 5)) == pytest.approx((200, 0, 0), abs=3)


def test_a_compressed_memory_serves_every_loss_and_reopens(tmp_path):
    actor, states, memory = make_actor(), random_states(6), TaskMemory(6, features=True, frame_bytes=120)
    memory.add_task(actor, states, "a")
    assert memory.nbytes == 6 * (120 + 2 * (8 * 6 + 4 + 5 * 8 * 6) + 8 + 8 + 2 * 3 * 4)
    memory.save(tmp_path / "memory")
    loaded = TaskMemory().load(tmp_path / "memory")
    assert (loaded[:] == memory[:]).all()
    assert loaded[2]["pixels"].shape == SHAPE
    assert loaded["pixels"][2].equal(loaded[2]["pixels"])
    assert (loaded["pixels"] / 255 - states["pixels"]).abs().mean() > 0.1  # Noise does not survive, ...
    torch.testing.assert_close(loaded["logits"], actor(states)["logits"], atol=1e-3, rtol=1e-3)  # but its logits do.
    assert FeatureAttentionLoss(actor)(loaded.sample(8))["fam_distance"] < 0.01
    assert FeatureMatchingLoss(actor)(loaded.sample(8))["fm_distance"] < 0.01


def test_what_cannot_be_compressed_is_refused():
    with pytest.raises(ValueError, match="at least 100"):
        TaskMemory(frame_bytes=10)
    with pytest.raises(ValueError, match="Only frames of bytes"):
        compress_frames(TensorDict(pixels=torch.zeros(1, 4, 8, 8), batch_size=[1]), 200)
    actor, memory = make_actor(), TaskMemory(4, maps=False)
    memory.record(actor, ClockEnv([5]), "a", episodes=1)
    with pytest.raises(KeyError, match="attention_map"):
        FeatureAttentionLoss(actor)(memory[:])


def test_a_loaded_memory_with_nested_frames_takes_more_tasks(tmp_path):
    actor = TensorDictModule(convnet(), [("seen", "pixels")], ["logits"])
    states, memory = random_states(2).rename_key_("pixels", ("seen", "pixels")), TaskMemory(2, frame_bytes=120)
    memory.add_task(actor, states, "a")
    memory.save(tmp_path / "memory")
    memory.load(tmp_path / "memory").add_task(actor, states, "b")
    assert memory["seen", "pixels"].shape == (4, *SHAPE)


@pytest.mark.parametrize("channels", [1, 2, 4, 6])
def test_grey_and_stacked_frames_keep_each_channel(channels):
    ramps = (torch.arange(40)[:, None] + torch.arange(30) + 30 * torch.arange(channels).view(-1, 1, 1)).byte()
    kept = compress_frames(TensorDict(pixels=ramps[None], batch_size=[1]), 600)
    assert kept.bytes() == 600
    assert (decompress_frames(kept)["pixels"][0].float() - ramps).abs().mean() < 2
