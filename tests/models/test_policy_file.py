import json
import lzma
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from fmal_torchrl import load_policy
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.models.policy_file import behaviour, save_policy

FORMAT_1 = Path(__file__).parents[1] / "data/format_1"
FRAMES = (torch.arange(2 * 3 * 64 * 64) * 7 % 251).to(torch.uint8).reshape(2, 3, 64, 64)


def logits(actor):
    return actor(TensorDict(pixels=FRAMES, batch_size=[2]))["logits"]


@pytest.mark.parametrize("network", ["impala", "small"])
def test_a_saved_policy_gives_the_same_logits(network, tmp_path):
    actor = (agent := Agent(network, SPACES)).actor()
    save_policy(actor, agent, tmp_path / "policy.safetensors")
    stream = torch.get_rng_state()
    loaded = load_policy(str(tmp_path))
    assert torch.get_rng_state().equal(stream)
    assert logits(loaded).equal(logits(actor))


@pytest.mark.parametrize("network", ["impala", "small"])
def test_format_1_opens(network, tmp_path):
    path = tmp_path / "policy.safetensors"
    path.write_bytes(lzma.decompress((FORMAT_1 / f"{network}_policy.safetensors.xz").read_bytes()))
    expected = json.loads((FORMAT_1 / "logits.json").read_text())[network]
    torch.testing.assert_close(logits(load_policy(path)), torch.tensor(expected), atol=1e-4, rtol=1e-3)


def test_the_frames_that_recognise_a_users_cnn_stay_those_of_stored_files():
    seen = TensorDictModule(lambda pixels: pixels.flatten(1).sum(1), ["pixels"], ["logits"])
    seen.weight = torch.nn.Parameter(torch.ones(()))
    assert behaviour(seen, SPACES)[[0, 7, 31], 0].tolist() == [6240, 1569375, 1555982]


def test_frames_that_are_already_scaled_are_refused():
    with pytest.raises(TypeError, match="Drop ToTensorImage"):
        Agent("small", SPACES).actor()(TensorDict(pixels=FRAMES / 255))
