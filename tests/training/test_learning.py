"""A toy sequence on which the loop as a whole must do what the paper says."""

import pytest
from quick import GAMES, TOY, run

from fmal_torchrl import FeatureAttentionLoss
from fmal_torchrl.memory.packing import unpack_network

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


def test_a_task_that_returns_gets_the_logits_and_teacher_of_its_newest_network(tmp_path):
    words = [
        *LEARNING,
        "steps_per_task=2048",
        "method=fmal_plus",
        "memory.budget=200kB",
        "cycles=2",
        "memory.episodes=32",
    ]
    state, _ = run(tmp_path, *words)
    memory, name = state.method.memory, state.results.tasks[0]
    rows = memory[: memory.sizes[name]]
    teacher = unpack_network(memory.teachers[name], state.agent.actor())
    stale, newest, taught = (
        actor(rows.select("pixels"))["logits"]
        for actor in (state.agent_after(1).actor(), state.agent_after(3).actor(), teacher)
    )
    assert rows["logits"].allclose(newest, atol=1e-5)
    assert 3 * (taught - newest).abs().mean() < (taught - stale).abs().mean()
