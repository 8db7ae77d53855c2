import pytest
from quick import GAMES, TOY, Updates, experiment, learn, load_config, run, train

from fmal_torchrl.runs.unused_options import unused_so_far
from fmal_torchrl.tracking.terminal import returns_table


def cues(count):
    tasks = ",".join(f"{{game:{GAMES}:Cue,task:{task},size:10}}" for task in range(count))
    sizes = ["steps_per_task=8", "ppo.num_envs=2", "ppo.rollout_steps=4", "ppo.minibatches=1", "memory.episodes=1"]
    return [*TOY, f"tasks=[{tasks}]", *sizes, "method=lm", "eval.episodes=6", "eval.periodic_episodes=2"]


def test_with_many_tasks_only_the_first_and_last_evaluations_are_in_full(tmp_path):
    results = run(tmp_path / "few", *cues(9))[0].results
    assert [each.episodes for each in results.evaluations] == [6, *[2] * 8, 6, 6]
    assert [each.episodes for each in results.deliveries] == [*[2] * 8, 6]
    assert returns_table(results).startswith("Mean return over 2 to 6 episodes")
    in_full = run(tmp_path / "all", *cues(9), "eval.periodic_episodes=32")[0].results
    assert {each.episodes for each in in_full.evaluations} == {6}
    assert in_full.evaluations[-1] == results.evaluations[-1]


def test_a_row_keeps_its_episodes_when_a_run_grows_to_many_tasks(tmp_path, no_picture):
    train(tmp_path / "short", *cues(8))
    longer = train(tmp_path / "long", *cues(10), f"continue_from={tmp_path / 'short'}")
    assert [each["episodes"] for each in longer["evaluations"]] == [*[6] * 9, 2, 6, 6]


@pytest.mark.parametrize(("count", "may_change"), [(8, True), (9, False)])
def test_the_episodes_between_tasks_cannot_change_once_used(tmp_path, count, may_change):
    with pytest.raises(KeyboardInterrupt):
        learn(stopped := experiment(tmp_path, *cues(count)), Updates(lambda doing, _: doing.startswith("task 2")))
    given = load_config([*cues(count), "eval.periodic_episodes=4"])
    unused = unused_so_far(stopped.state.checkpoints.load(), stopped.config, given)
    assert ("eval.periodic_episodes" in unused) == may_change
