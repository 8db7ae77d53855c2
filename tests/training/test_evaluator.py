import numpy as np
import pytest
from quick import BRIEF, GAMES, TOY, Updates, experiment, learn, load_config, run, train

from fmal_torchrl.report.scores import score
from fmal_torchrl.report.selection import Found, make_rows
from fmal_torchrl.results.metrics import cora_metrics
from fmal_torchrl.runs.unused_options import unused_so_far
from fmal_torchrl.tracking.terminal import returns_table
from fmal_torchrl.training.evaluator import plays_in_full


def cues(count):
    tasks = ",".join(f"{{game:{GAMES}:Cue,task:{task},size:10,score_range:[0,1]}}" for task in range(count))
    sizes = ["steps_per_task=8", "ppo.num_envs=2", "ppo.rollout_steps=4", "ppo.minibatches=1", "memory.episodes=1"]
    return [*TOY, f"tasks=[{tasks}]", *sizes, "method=lm", "eval.episodes=6", "eval.periodic_episodes=2"]


@pytest.mark.parametrize("words", [[], pytest.param(["method=specialists"], marks=pytest.mark.slow)])
def test_with_many_tasks_fewer_episodes_are_played_and_the_metrics_stay(tmp_path, words):
    scores = {}
    for name, periodic in (("few", 2), ("all", 32)):
        results = run(tmp_path / name, *cues(9), *words, f"eval.periodic_episodes={periodic}")[0].results
        rows = make_rows(Found({name: results}))
        scores[name] = score(rows[-1], rows, "train")[0]
        counts = [each.train_episodes for each in results.evaluations]
        assert counts[0] == counts[-1] == [6] * 9
        assert counts[3] == ([2, 2, 6, 6, 2, 2, 2, 2, 2] if name == "few" else [6] * 9)
        assert set(results.frame()["episodes"]) == {min(periodic, 6), 6}
        assert returns_table(results).startswith(f"Mean return over {'2 to ' * (name == 'few')}6 episodes")
    for key in ("backward_transfer", "forward_transfer", "performance"):
        assert scores["few"][key] == pytest.approx(scores["all"][key])


def test_coras_metrics_read_only_what_is_played_in_full():
    sequence, rng = [*range(10), 3, 10], np.random.default_rng(0)
    in_full = [[plays_in_full(sequence, trained, task) for task in range(11)] for trained in range(1, 13)]
    returns, untrained, largest = rng.random((12, 11)), rng.random(11), np.ones(11)
    noisy = np.where(in_full, returns, rng.random((12, 11)))
    assert (noisy != returns).mean() > 0.6
    assert cora_metrics(noisy, untrained, sequence, largest) == pytest.approx(
        cora_metrics(returns, untrained, sequence, largest)
    )


def test_old_returns_keep_their_episodes_when_a_run_grows_to_many_tasks(tmp_path, store, no_picture):
    train(tmp_path / "short", *cues(8))
    longer = train(tmp_path / "long", *cues(10), f"continue_from={tmp_path / 'short'}")
    assert longer["evaluations"][8]["train_episodes"] == [*[6] * 9, 2]


@pytest.mark.parametrize(("count", "may_change"), [(8, True), (9, False)])
def test_the_episodes_between_tasks_cannot_change_once_used(tmp_path, count, may_change):
    with pytest.raises(KeyboardInterrupt):
        learn(stopped := experiment(tmp_path, *cues(count)), Updates(lambda doing, _: doing.startswith("task 2")))
    given = load_config([*cues(count), "eval.periodic_episodes=4"])
    unused = unused_so_far(stopped.state.checkpoints.load(), stopped.config, given)
    assert ("eval.periodic_episodes" in unused) == may_change


def test_only_what_the_score_reads_is_played_in_full_when_asked(tmp_path):
    words = [*BRIEF, "episode_limit=8", "method=lm", "eval.episodes=4", "eval.in_full=score"]
    results = run(tmp_path / "procgen", *words)[0].results
    assert [each.unseen_episodes for each in results.evaluations] == [[4, 4], [4, 2], [4, 4], [4, 4]]
    assert {count for each in results.evaluations for count in each.train_episodes} == {2}
    assert returns_table(results).startswith("Mean return over 2 to 4 episodes")
    results = run(tmp_path / "toy", *cues(3), "eval.in_full=score")[0].results
    assert [each.train_episodes for each in results.evaluations] == [[6] * 3, [6, 2, 2], [2, 6, 2], [6] * 3, [6] * 3]
