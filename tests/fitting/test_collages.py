import pytest
import torch
from toys import make_actor, random_states

from fmal_torchrl import TaskMemory
from fmal_torchrl.fitting.collages import OldStates


@pytest.fixture
def memory():
    """Each frame is of one grey, whose tens give its task."""
    memory, actor = TaskMemory(9), make_actor()
    for task, size in enumerate([9, 2, 5]):
        greys = (10 * task + torch.arange(size)) / 255
        states = random_states(size)
        memory.add_task(actor, states.set("pixels", greys.view(-1, 1, 1, 1).expand_as(states["pixels"])), task)
    return memory


def test_a_collage_joins_two_frames_of_one_task_and_leaves_the_memory_as_it_was(memory):
    before, stored = memory[:].clone(), OldStates(memory, exclude=1)
    batches = [stored.collages(6) for _ in range(50)]
    greys = [frame.unique() for batch in batches for frame in batch["pixels"]]
    assert {len(each) for each in greys} == {1, 2}
    assert sorted((each // 10).unique().item() for each in greys) == [0] * 150 + [2] * 150
    assert "logits" not in batches[0]
    assert (memory[:] == before).all()


def test_plain_rows_keep_their_logits_and_no_task_is_favoured_in_a_small_batch(memory):
    stored, logits = OldStates(memory), {row["pixels"].max().item(): row["logits"] for row in memory[:]}
    rows = [stored.plain(1)[0] for _ in range(600)]
    assert all(row["logits"].equal(logits[row["pixels"].max().item()]) for row in rows)
    tasks = torch.stack([row["pixels"].max() // 10 for row in rows])
    assert tasks.bincount().tolist() == pytest.approx([200] * 3, abs=40)
