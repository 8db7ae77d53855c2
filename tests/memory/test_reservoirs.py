import pytest
import torch
from scipy import stats
from tensordict import TensorDict

from fmal_torchrl import UnrollReservoir


def rollout(index):
    """Two games of seven steps, which make two unrolls of three each. A step's number says where it is from."""
    number = 100 * index + 10 * torch.arange(2)[:, None] + torch.arange(7)
    return TensorDict(number=number, next={"number": number + 1}, batch_size=[2, 7])


def test_every_unroll_is_as_likely_to_be_kept_and_stays_whole():
    kept = []
    for seed in range(150):
        reservoir = UnrollReservoir(5 * 48 + 47, 2, seed=seed)
        for index in range(5):
            reservoir.extend(rollout(index))
        assert (len(reservoir), reservoir.nbytes) == (5, 240)
        unrolls = reservoir.sample(100)["number"].unique(dim=0)
        assert (unrolls.diff() == 1).all()
        kept += unrolls[:, 0].tolist()
    starts, counts = torch.tensor(kept).unique(return_counts=True)
    assert starts.tolist() == [100 * index + offset for index in range(5) for offset in (0, 3, 10, 13)]
    assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("before", [0, 1, 3])
def test_a_loaded_reservoir_goes_on_as_the_original_does(before):
    original, loaded = UnrollReservoir(300, 2), UnrollReservoir(300, 2, seed=1)
    for index in range(before):
        original.extend(rollout(index))
    loaded.load_state_dict(original.state_dict())
    for reservoir in (original, loaded):
        reservoir.extend(rollout(9))
    assert (original.sample(50) == loaded.sample(50)).all()
