"""The related methods as whole runs, on a toy sequence and a user's network."""

import functools
import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from games import cnn
from quick import GAMES, TOY, Updates, experiment, learn, load_config, run, train, weights
from tensordict import TensorDict
from torch.distributions import Categorical, kl_divergence

from fmal_torchrl import TaskMemory, load_policy, recipe
from fmal_torchrl.cli import evaluate, report
from fmal_torchrl.cli.train import main
from fmal_torchrl.config.reading import build_config
from fmal_torchrl.results.results import Results
from fmal_torchrl.training.checkpoints import Checkpoints
from fmal_torchrl.training.ppo import make_ppo_loss

pytestmark = pytest.mark.usefixtures("no_picture")
FIRST, SECOND, THIRD = f"{GAMES}:Cue", f"{GAMES}:shifted", f"{{game:{GAMES}:Cue,task:2}}"
TWO = [*TOY, "memory.budget=2MB", f"tasks=[{FIRST},{SECOND}]"]
THREE = [*TWO, f"tasks=[{FIRST},{SECOND},{THIRD}]"]
LEARNING = [*TWO, "steps_per_task=3072", "ppo.lr=3e-3", "ppo.epochs=2", "ppo.gamma=0", "eval.episodes=64"]
LEARNING += ["ppo.entropy_coeff=0.1", "ewc.samples=128", "mas.samples=64"]
# Weights that suit this small problem.
WORDS = {
    "gem": ["memory.budget=20kB"],
    "agem": ["memory.budget=20kB"],
    "der": ["der.alpha=0.3", "steps_per_task=6144"],
    "online_ewc": ["ewc.alpha=1e7"],
    "l2": ["l2.alpha=1"],
    "si": ["si.alpha=1e6"],
    "mas": ["mas.alpha=10"],
    "lwf": ["lwf.alpha=3"],
    "pnc": ["ewc.alpha=1e7", "steps_per_task=6144"],
    "experts": ["memory.budget=100kB"],
    "packnet": [],
    "progressive": [],
}
FRAMES = TensorDict(pixels=torch.randint(256, (9, 1, 6, 6), generator=torch.Generator().manual_seed(0)).byte())


def logits(actor):
    return actor(FRAMES.copy().auto_batch_size_(1))["logits"]


@pytest.fixture(scope="module")
def forgotten(tmp_path_factory):
    @functools.cache
    def after(steps):
        state, _ = run(tmp_path_factory.mktemp("finetune"), *LEARNING, "method=finetune", f"steps_per_task={steps}")
        return state.results.evaluations[-1].train[0]

    return after


@pytest.mark.parametrize("method", WORDS)
@pytest.mark.slow
def test_it_keeps_more_than_fine_tuning(tmp_path, method, forgotten):
    results = run(tmp_path, *LEARNING, f"method={method}", *WORDS[method])[0].results
    first, second = results.evaluations[-1].train
    assert first > forgotten(results.steps_per_task) + 0.25
    assert second > 0.5 or method not in ("gem", "agem", "der", "experts", "packnet", "progressive")
    assert results.told_task == (method in ("packnet", "progressive"))
    assert not results.over_budget


@pytest.mark.filterwarnings("error:This run cannot resume")
@pytest.mark.parametrize("method", WORDS)
def test_it_resumes_with_all_its_state_and_extends(tmp_path, method):
    words = [
        f"method={method}",
        "steps_per_task=256",
        "ppo.rollout_steps=8",
        "packnet.room_for=3",
        *["memory.budget=6kB"] * ("gem" in method),
    ]
    whole, updates = run(tmp_path / "whole", *THREE, *words)
    run(tmp_path / "two", *TWO, *words)
    shutil.copytree(tmp_path / "two", tmp_path / "three")
    longer = experiment(tmp_path / "three", *THREE, *words)
    longer.state.reopen()
    with pytest.raises(KeyboardInterrupt):
        learn(longer, stopped := Updates(lambda _, updates: updates == 1))
    resumed = experiment(tmp_path / "three", *THREE, *words)
    assert (resumed.state.step, stopped[0]["train/task"]) == (640, 2)
    assert comparable(resumed.state.state_dict()) == comparable(longer.state.state_dict())
    results = learn(resumed).results
    assert weights(tmp_path / "three/stages/2.safetensors").equal(weights(tmp_path / "whole/stages/2.safetensors"))
    assert results.evaluations[:3] == whole.results.evaluations[:3]
    # An expert is deflated, so its size varies with the weights.
    assert results.memory_bytes == pytest.approx(whole.results.memory_bytes, abs=500 * (method == "experts"))
    assert stopped[0] | {"steps_per_second": 0} == updates[4] | {"steps_per_second": 0}


def comparable(state):
    listed = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, state)
    return {key: listed[key] for key in ("agent", "method", "flags", "within_task")}


@pytest.mark.parametrize("method", ["packnet", "progressive"])
@pytest.mark.parametrize("words", [[], ["ppo.muon_lr=0.01", "fresh_outputs=true", "cycles=2", "memory.budget=9MB"]])
def test_an_old_tasks_logits_are_bit_identical_after_later_tasks(tmp_path, method, words):
    state, _ = run(tmp_path, *THREE, f"method={method}", "steps_per_task=1024", "packnet.retrain_share=0.5", *words)
    sequence, address = state.results.sequence, f"{GAMES}:cnn"
    then = [
        logits(load_policy(tmp_path / f"stages/{n + 1}.safetensors", network=address)) for n in range(len(sequence))
    ]
    for count, expected in enumerate(then, 1):
        assert logits(state.method.recall(count).actor()).equal(expected)
    for task, expected in zip(sequence[-3:], then[-3:], strict=True):
        assert logits(load_policy(tmp_path, task=task.upper(), network=cnn)).equal(expected)
    assert not then[0].allclose(then[1])
    with pytest.raises(ValueError, match="Pass task= one of: cue"):
        load_policy(tmp_path, network=cnn)
    with pytest.raises(ValueError, match="Unknown task"):
        load_policy(tmp_path, task="../stages/1", network=cnn)


@pytest.mark.usefixtures("store")
def test_packnet_extends_into_the_room_that_it_left_and_no_further(tmp_path):
    for name, room in {"full": 0, "roomy": 3}.items():
        train(tmp_path / name, *TWO, "method=packnet", f"packnet.room_for={room}")
    with pytest.raises(SystemExit, match="room for 2 trainings"):
        train(tmp_path / "refused", *THREE, "method=packnet", f"continue_from={tmp_path / 'full'}")
    train(tmp_path / "longer", *THREE, "method=packnet", f"continue_from={tmp_path / 'roomy'}")
    run(tmp_path / "whole", *THREE, "method=packnet")
    assert weights(tmp_path / "longer/stages/3.safetensors").equal(weights(tmp_path / "whole/stages/3.safetensors"))
    assert recipe.frame(tmp_path / "longer")["told_task"].all()


def test_progress_and_compress_trains_one_network_at_a_time(tmp_path):
    built = experiment(tmp_path, *TWO, "method=pnc", "steps_per_task=1024", "ewc.alpha=7")
    (part,), agent, seen = built.state.method.parts.values(), built.state.agent, []

    def note(step, metrics):
        seen.append((logits(agent.actor()), logits(part.base.actor()), metrics))

    untrained = logits(part.base.actor())
    learn(built, note)
    active, base, metrics = zip(*seen, strict=True)
    assert active[0].equal(active[1]) and active[2].equal(active[3]) and not active[1].equal(active[2])
    assert base[0].equal(untrained) and base[2].equal(base[1]) and not base[3].equal(base[2])
    assert ["train/loss_objective" in each for each in metrics] == [True, False] * 2
    assert metrics[1]["train/loss_ewc"] == 0 < metrics[3]["train/loss_ewc"]
    assert logits(load_policy(tmp_path, network=cnn)).equal(base[3])
    assert logits(agent.column(0).actor()).equal(base[1])

    part.rollouts, batch = 1, FRAMES.copy().auto_batch_size_(1).set("logits", active[3].detach())
    ((fisher, _),) = part.fisher.anchors(torch.cat([each.flatten() for each in part.base.actor().parameters()]))
    part.base.policy_output.bias.data += torch.tensor([0.5, 0, 0])
    terms = part.loss(make_ppo_loss(agent, built.config.ppo), "any")(batch)
    expected = kl_divergence(Categorical(logits=active[3]), Categorical(logits=logits(part.base.actor()))).mean()
    assert terms["loss_distill"].item() == pytest.approx(expected.item(), rel=1e-4)
    assert terms["loss_ewc"].item() == pytest.approx(3.5 * fisher[-3].item() * 0.25, rel=1e-4)


def test_der_keeps_states_of_all_of_training_with_the_logits_of_their_moment(tmp_path):
    built, played = experiment(tmp_path, *TWO, "method=der", "steps_per_task=1024", "memory.budget=9600"), []
    (part,), observe = built.state.method.parts.values(), built.state.method.observe
    built.state.method.observe = lambda rollout: (played.append(rollout.reshape(-1).clone()), observe(rollout))
    learn(built, updates := Updates())
    rows = part.reservoir.sample(4000)
    kept = torch.cat([rows["pixels"].flatten(1), rows["logits"]], 1)
    offered = [torch.cat([each["pixels"].flatten(1), each["logits"]], 1) for each in played]
    found = torch.stack([(kept[:, None] == each.unique(dim=0)).all(2).any(1) for each in offered])
    assert found.sum(0).eq(1).all()
    assert found.float().mean(1).tolist() == pytest.approx([0.25] * 4, abs=0.1)
    assert ["train/loss_logits" in each for each in updates] == [False, True, True, True]


@pytest.mark.usefixtures("store", "short_episodes")
def test_the_commands_take_the_task_and_mark_who_is_told_it(tmp_path, capsys):
    words = ["method=progressive", "memory.budget=10MB", "analysis.states=2", "analysis.clip_steps=2"]
    final = train(tmp_path / "run", *words)["final"]
    assert "Could not make" not in capsys.readouterr().err

    def mean(*words):
        evaluate.main([str(tmp_path / "run"), *words, "--out", str(out := tmp_path / f"{len(words)}{words[-1]}.json")])
        return json.loads(out.read_text())["tasks"][0]["mean"]

    assert mean("--task", "BossFight") == final[1]
    assert mean("--games", "starpilot", "--task", "starpilot") == final[0]
    assert isinstance(mean("--games", "maze", "--task", "bossfight"), float)
    with pytest.raises(SystemExit, match="--task says which plays"):
        mean("--games", "maze")
    report.main([str(tmp_path / "run"), "--out", str(tmp_path / "report"), "--no-mlflow"])
    assert "progressive [told the task]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["method=packnet+lm"], "as packnet does, combine with no other"),
        (["method=gem+agem"], "Choose one"),
        (["method=packnet", "cycles=200"], "room for 255"),
        (["method=pnc"], "two phases"),
        (["method=der", "memory.budget=40"], "one state takes 48"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, words, message):
    with pytest.raises(ValueError, match=message):
        experiment(tmp_path, *TWO, *words)


@pytest.mark.parametrize("method", ["l2", "si", "mas", "lwf", "pnc", "packnet", "progressive"])
def test_the_budget_that_is_asked_for_is_what_is_kept(tmp_path, method):
    words = [*THREE, f"method={method}", "steps_per_task=1024"]
    kept = run(tmp_path / "run", *words)[0].results.memory_bytes
    with pytest.raises(ValueError, match=f"at least {kept:,} bytes"):
        experiment(tmp_path / "refused", *words, "memory.budget=1000")


def test_a_methods_own_default_follows_the_method_and_a_chosen_value_stays():
    lm, fmal = (load_config([f"method={method}"]) for method in ("lm", "fmal"))
    assert (lm.adapt.lr, fmal.adapt.lr, load_config(["method=lm", "adapt.lr=0.001"]).adapt.lr) == (0.01, 0.001, 0.001)
    assert (build_config({"method": "fmal"}, lm).adapt.lr, build_config({"method": "lm"}, fmal).adapt.lr) == (
        0.001,
        0.01,
    )
    for stored in (0.001, 0.05):
        lm.adapt.lr = stored
        assert build_config({}, lm).adapt.lr == build_config({"method": "fmal"}, lm).adapt.lr == stored


@pytest.fixture
def release_0_5(tmp_path, monkeypatch, shared_store):
    """Its runs, and the words that name their code."""
    with tarfile.open(Path(__file__).parents[1] / "data/release_0_5/runs.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shared_store}/mlflow.db")
    tasks = f"tasks=[{{game:{GAMES}:Cue,size:3}},{{game:{GAMES}:Cue,size:3,task:1}}]"
    return [tasks, f"network={GAMES}:cnn", "edited_code=accept"]


def test_a_run_of_release_0_6_opens_and_goes_on(release_0_5, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "data/release_0_6/runs.tar.xz") as archive:
        archive.extractall(tmp_path)
    old, tasks = TaskMemory().load("fmal"), release_0_5[0][:-1] + f",{{game:{GAMES}:Cue,size:3,task:2}}]"
    assert load_policy("fmal", network=cnn)(old[:])["logits"].isfinite().all()
    main([*release_0_5[1:], tasks, "continue_from=fmal", "out=longer"])
    assert Results.load(Path("longer")).deliveries[1].train[:2] == Results.load(Path("fmal")).evaluations[-1].train
    assert (TaskMemory().load("longer")[:2] == old[:2]).all()


def test_an_unfinished_der_ends_under_the_new_definition_and_is_never_pooled(release_0_5, capsys):
    old = TaskMemory(1)
    old.load_state_dict(Checkpoints(Path("der/stopped")).load()["method"]["memory"])
    built = experiment(Path("der/stopped"), *release_0_5, "memory.budget=2kB")
    carried = built.state.method.parts["der"].reservoir
    assert carried.offered == 512
    assert carried.sample(2000)["logits"].unique(dim=0).equal(old[:]["logits"].unique(dim=0))
    main(["out=der/stopped", *release_0_5])
    train(Path("der/new"), *release_0_5, "method=der", "memory.budget=2kB", "seed=2")
    assert not Results.load(Path("der/stopped")).over_budget
    capsys.readouterr()
    report.main(["der", "--out", "report", "--no-mlflow"])
    said = capsys.readouterr().out
    assert all(f"der.definition={mark})" in said for mark in ("1", "1+2", "2"))
    assert "earlier definition" in said
    assert set(recipe.frame("der")["method"]) == {"der", "der (der.definition=1)", "der (der.definition=1+2)"}


def test_an_unfinished_online_ewc_goes_on_with_its_fisher_normalised(release_0_5):
    old, _ = Checkpoints(Path("online_ewc/stopped")).load()["method"]["parts"]["online_ewc"]["fisher"]["saved"][2][
        "tasks"
    ][None]
    built = experiment(Path("online_ewc/stopped"), *release_0_5)
    ((fisher, _),) = built.state.method.parts["online_ewc"].anchors.anchors(old)
    torch.testing.assert_close(fisher, old / old.norm())
    settings = learn(built).results.settings
    assert (settings["online_ewc.definition"], settings["ewc.alpha"]) == ("1+2", 10)
