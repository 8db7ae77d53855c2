import pytest
import torch
from torch.nn.functional import one_hot

from fmal_torchrl.core.spaces import Spaces
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.models.cnns import Symbols
from fmal_torchrl.models.onednn import gains_from_onednn


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_symbol_gets_a_channel_and_unknown_ones_get_none(dtype):
    numbers = torch.randint(14, (9, 3, 7, 5))
    expected = torch.cat([one_hot(numbers[:, index], 14)[..., :count] for index, count in enumerate((11, 6, 3))], -1)
    assert Symbols()(numbers.to(dtype) / 255).equal(expected.movedim(-1, 1).to(dtype))


@pytest.mark.parametrize(("frame", "features"), [((3, 64, 64), (64, 4, 4)), ((4, 84, 84), (64, 6, 6))])
def test_the_light_cnn_leaves_a_map_and_runs_on_onednn(frame, features):
    cnn = Agent("light", Spaces(frame, 4)).cnn
    assert cnn(torch.zeros(frame, dtype=torch.uint8)).shape == features
    assert gains_from_onednn(cnn, frame)
