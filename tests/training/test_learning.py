"""A toy sequence on which the loop as a whole must do what the paper says."""

import pytest
import torch
from quick import GAMES, TOY, run

from fmal_torchrl import FeatureAttentionLoss

LEARNING = [*TOY, "steps_per_task=4096", "ppo.lr=3e-3", "ppo.epochs=2", "ppo.gamma=0", "eval.episodes=64"]
LEARNING += ["adapt.steps=300", "adapt.lr=0.01", "adapt.batch_size=32", "fam.alpha=0.03"]
LEARNING += [f"tasks=[{GAMES}:Cue,{GAMES}:shifted]", "fresh_outputs=true"]


@pytest.fixture(scope="module")
def fine_tuned(tmp_path_factory):
    return run(tmp_path_factory.mktemp("lm"), *LEARNING, "method=lm")[0]


def drift(state):
    """Of the learner's maps on the first task's stored states."""
    memory = state.method.memory
    return FeatureAttentionLoss(state.agent.actor())(memory[: next(iter(memory.sizes.values()))])["fam_distance"]


def test_fine_tuning_learns_each_task_and_forgets_the_first(fine_tuned):
    (first, _), (forgotten, second) = (row.train for row in fine_tuned.results.of_kind("after_task"))
    assert min(first, second) > 0.85 > 0.4 > forgotten


def test_fmal_learns_and_keeps_both(tmp_path, fine_tuned):
    state, _ = run(tmp_path, *LEARNING, "method=fmal")
    (first, unmet), both = (row.train for row in state.results.deliveries)
    assert (min(first, *both) > 0.85, unmet) == (True, None)
    assert drift(state) < drift(fine_tuned) / 2


@pytest.mark.parametrize(
    ("held_share", "kind"), [(0.9, torch.nn.Module), (0.01, torch.Tensor)], ids=["exact", "packed"]
)
def test_fmal_plus_keeps_both_where_its_learner_forgets(tmp_path, held_share, kind):
    words = ["method=fmal_plus", "memory.budget=200kB", "consolidate.steps=200", f"consolidate.held_share={held_share}"]
    state, _ = run(tmp_path, *LEARNING, *words, "consolidate.batch_size=16", "consolidate.lr=0.01")
    assert state.results.of_kind("after_task")[-1].train[0] < 0.7 < 0.85 < min(state.results.deliveries[-1].train)
    assert isinstance(state.method.parts["fmal_plus"].held, kind)
    assert 180_000 < state.results.memory_bytes <= 200_000


@pytest.mark.slow
def test_a_task_that_returns_gets_the_logits_of_its_newest_network(tmp_path):
    state, _ = run(tmp_path, *LEARNING, "steps_per_task=1024", "method=lm", "cycles=2", "memory.episodes=32")
    rows = state.method.memory[: state.method.memory.sizes[state.results.tasks[0]]]
    stale, newest = (state.agent_after(count).actor()(rows.select("pixels"))["logits"] for count in (1, 3))
    assert rows["logits"].allclose(newest, atol=1e-5)
    assert not rows["logits"].allclose(stale, atol=1e-2)
