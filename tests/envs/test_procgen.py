import itertools
import json
import multiprocessing
import sys
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchrl.collectors import Collector
from torchrl.envs import check_env_specs
from toys import scripted

from fmal_torchrl.envs import GAMES, make_procgen
from fmal_torchrl.envs.engine import explaining_missing_libraries
from fmal_torchrl.envs.procgen.engines import engine_name
from fmal_torchrl.envs.procgen.task import LEVEL_LIMIT, ProcgenTask

DATA = Path(__file__).parents[1] / "data"
RECORDED = json.loads((DATA / "procgen_episodes.json").read_text())


def replayed(recorded, later_levels=0):
    """The frames `[steps, 3, 64, 64]` of the steps that have means, the rewards, and the episode ends."""
    level = recorded["level"] + later_levels
    env = make_procgen(recorded["game"], mode=recorded["mode"], num_levels=1, start_level=level)
    state, frames, rewards, ends = env.reset(), [], {}, []
    for time, digit in enumerate(recorded["actions"]):
        if str(time) in recorded["frame_rgb_means"]:
            frames.append(state["pixels"].float())
        step, state = env.step_and_maybe_reset(state.set("action", torch.tensor([int(digit, 16)])))
        if step["next", "reward"].item():
            rewards[str(time)] = step["next", "reward"].item()
        if step["next", "done"].item():
            ends.append(time)
    return torch.cat(frames), rewards, ends


def distance(frames, recorded):
    """The mean distance of each pixel of the first and last frame from the closest of OpenAI's within a pixel."""
    sheet = torch.tensor(np.array(Image.open(DATA / "procgen_frames.png"))).float()
    true = sheet.view(2, 64, 16, 64, 3)[:, :, RECORDED.index(recorded)].permute(0, 3, 1, 2)
    near = torch.nn.functional.pad(true, [1] * 4, "replicate").unfold(2, 3, 1).unfold(3, 3, 1).flatten(-2)
    return (frames[[0, -1], ..., None] - near).abs().mean(1).amin(-1).mean()


@pytest.mark.parametrize("recorded", RECORDED, ids=lambda recorded: recorded["game"])
def test_it_reproduces_openais_episodes(recorded, engine):
    frames, rewards, ends = replayed(recorded)
    assert ends == recorded["episode_ends"]
    assert rewards == pytest.approx(recorded["rewards"])
    if engine == "openai":
        assert frames.mean((2, 3)).numpy() == pytest.approx(np.array([*recorded["frame_rgb_means"].values()]), abs=0.25)
    wrong = [frames[:, order] for order in itertools.permutations(range(3)) if order != (0, 1, 2)]
    wrong.append(replayed(recorded, later_levels=1)[0])
    assert 2 * distance(frames, recorded) < min(distance(each, recorded) for each in wrong)


@pytest.mark.parametrize(("game", "mode"), [(game, mode) for game, modes in GAMES.items() for mode in modes])
def test_specs(game, mode, engine):
    with closing(make_procgen(game, num_envs=2, mode=mode)) as env:
        check_env_specs(env)
        pixels = env.reset()["pixels"]
    assert (pixels.shape, pixels.dtype) == ((2, 3, 64, 64), torch.uint8)


def test_a_collected_batch_has_no_false_transitions(engine):
    options = {"num_levels": 3, "start_level": 10}
    collector = Collector(make_procgen("starpilot", num_envs=4, **options), frames_per_batch=2000)
    batch = next(iter(collector))
    collector.shutdown()
    assert batch["next", "done"].sum() > 6
    assert set(batch["level"].flatten().tolist()) == {10, 11, 12}
    for game in batch:
        starts = [0, *(game["next", "done"].flatten().nonzero().flatten() + 1).tolist()]
        for start, stop in zip(starts, starts[1:], strict=False):  # noqa: RUF007
            # Each episode, replayed alone from its level's start, must give the same frames and rewards.
            episode = game[start:stop]
            alone = make_procgen("starpilot", num_levels=1, start_level=episode["level"][0].item())
            replay = alone.rollout(1000, scripted(episode["action"][:, None]))[0]
            for key in ("pixels", ("next", "pixels"), ("next", "reward"), ("next", "terminated"), ("next", "level")):
                assert replay[key].equal(episode[key])


def test_partial_steps_and_resets_leave_other_games_alone(engine):
    env, twin = (make_procgen("starpilot", num_envs=2, num_levels=1) for _ in range(2))
    first, forward = env.reset()["pixels"].clone(), torch.tensor([7, 7])
    state = env.step_mdp(env.step(env.reset().update({"action": forward, "_step": torch.tensor([True, False])})))
    expected = twin.step(twin.reset().set("action", forward))["next", "pixels"]
    assert state["pixels"].equal(torch.stack([expected[0], first[1]]))
    state = env.step_mdp(env.step(state.set("action", forward).exclude("_step")))
    state = env.reset(state.set("_reset", torch.tensor([[True], [False]])))
    assert state["pixels"].equal(torch.stack([first[0], expected[1]]))


def test_one_seed_repeats_and_neighbours_share_no_stream(engine):
    envs = [make_procgen("maze", num_envs=16, seed=seed) for seed in (0, 0, 1, 2)]
    levels = [env.reset()["level"].tolist() for env in envs]
    assert levels[0] == levels[1]
    assert len({*levels[1], *levels[2], *levels[3]}) == 48
    envs[0].set_seed(2)
    assert envs[0].reset()["level"].tolist() == levels[3]


def test_all_levels_begin_at_start_level(engine):
    assert make_procgen("maze", num_envs=8, start_level=2e9).reset()["level"].min() >= 2e9


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads through /proc")
def test_closing_stops_the_threads(engine):
    def threads():
        return len(list(Path("/proc/self/task").iterdir())) - threading.active_count()

    make_procgen("maze").close()  # Importing an engine starts threads of other libraries.
    before = threads()
    envs = [make_procgen("maze", num_envs=4) for _ in range(8)]
    for env in envs:
        env.close()
        env.close()
    assert threads() <= before + 1  # The last one may still be listed for a moment.


def test_closing_does_not_wait_for_the_lock_that_building_holds(openai_engine):
    env = make_procgen("maze", engine="openai")
    closer = threading.Thread(target=env.close)
    with env.games._engine._games[0]._ffi._lock:
        closer.start()
        closer.join(10)
        assert env.is_closed


def test_reset_opens_a_closed_environment_on_new_streams(engine):
    env = make_procgen("maze", num_envs=4)
    first = env.reset()
    env.close()
    with pytest.raises(RuntimeError, match="closed"):
        env.rand_step(first)
    assert set(env.reset()["level"].tolist()).isdisjoint(first["level"].tolist())


def test_bad_actions_are_refused():
    env = make_procgen("StarPilot", num_envs=2, mode="Easy")
    for action in (torch.tensor([0, 15]), torch.tensor([-1, 0]), torch.zeros(2), torch.eye(15).long()[:2]):
        with pytest.raises(ValueError, match="actions"):
            env.step(env.reset().set("action", action))


def test_stepping_past_the_end_is_refused(engine):
    env = make_procgen("starpilot")
    ended = env.rollout(1000)[:, -1]
    with pytest.raises(RuntimeError, match="Call reset"):
        env.step(ended.exclude("next"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"game": "coinrunn"}, "Did you mean coinrun"),
        ({"mode": "extreme"}, "easy, hard, exploration"),
        ({"mode": "exploration", "num_levels": 5}, "one fixed level"),
        ({"num_levels": -1}, "num_levels"),
        ({"num_levels": 5, "start_level": LEVEL_LIMIT - 1}, "num_levels"),
        ({"num_envs": 0}, "num_envs"),
        ({"engine": "gym"}, "envpool, openai"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make_procgen(**{"game": "coinrun"} | options)


def test_an_engine_that_is_not_installed_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "procgen", None)
    with pytest.raises(ImportError, match="Run .*fmal-install-openai") as missing:
        make_procgen("maze", engine="openai")
    assert Path(str(missing.value).partition("Run ")[2]).exists()


@pytest.mark.parametrize(("typed", "name"), [("OpenAI", "openai"), ("envpool ", "envpool"), ("", "envpool")])
def test_the_environment_names_the_default_engine(monkeypatch, typed, name):
    monkeypatch.setenv("FMAL_ENGINE", typed)
    assert (engine_name(), engine_name("auto"), engine_name("openai")) == (name, name, "openai")


@pytest.mark.parametrize(
    ("library", "package"),
    [("libEGL.so.1", "libegl1"), ("libOpenGL.so.0", "libopengl0"), ("libgthread-2.0.so.0", "libglib2.0-0")],
)
def test_a_missing_library_names_its_package(library, package):
    with pytest.raises(ImportError, match=f"apt install [^`]*{package}"), explaining_missing_libraries():
        raise OSError(f"{library}: cannot open shared object file: No such file or directory")


@pytest.mark.parametrize("seed", range(10))
def test_unseen_levels_overlap_no_training_range(seed):
    torch.manual_seed(seed)
    tasks = [ProcgenTask("maze", "easy", 10**8, start) for start in torch.randint(2 * 10**9, (6,)).tolist()]
    tasks.append(ProcgenTask("maze", "exploration"))
    unseen = tasks[0].unseen(tasks).levels
    assert len(unseen) > 10**8
    assert all(unseen.stop <= task.levels.start or task.levels.stop <= unseen.start for task in tasks)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_is_told_to_make_its_own_environment(engine):
    env = make_procgen("coinrun", num_envs=2)
    state = env.rand_action(env.reset())

    def child():
        for use in (lambda: env.step(state), env.reset, lambda: env.set_seed(1)):
            with pytest.raises(RuntimeError, match="fork"):
                use()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
