import json
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
from quick import experiment, load_config, run, train, weights

from fmal_torchrl import load_policy
from fmal_torchrl.methods.names import METHODS

pytestmark = pytest.mark.usefixtures("short_episodes", "no_picture")
OWN = f"{Path(__file__).parents[2] / 'recipes/custom_method.py'}:AnchorCnn"
STATE, STATE_WITH_FEATURES, UNROLL = 12_620, 12_620 + 2 * 2048, 21 * 12_365
CNN = 4 * (16 * 49 + 32 * 145 + 32 * 289)
ACTOR = CNN + 4 * (256 * 2049 + 15 * 257)
AGENT = ACTOR + 4 * 257
ADAPTERS = 4 * (16 * 17 + 32 * 145 + 32 * 33 + 32 * 289 + 256 * 2049 + 256 * 257 + 15 * 257 + 15 * 16 + 257 + 2)
ROOMY = dict.fromkeys(
    ["ewc", "online_ewc", "fmal+ewc", "l2", "si", "mas", "lwf", "progressive"], ("memory.budget=10MB",)
)
ROOMY["pnc"] = "memory.budget=12MB", "steps_per_task=128"
FEW_STEPS = "ppo.num_envs=2", "steps_per_task=64", "adapt.batch_size=8"
# Each method's terms, its bytes under a budget of 1MB or a roomy one, and the method of its training alone.
EXPECTED = {
    "fmal_plus": (set(), pytest.approx(58 * STATE + ACTOR / 9, rel=0.03), "finetune"),  # The held policy is packed.
    "fam+fmal_plus": ({"fam"}, pytest.approx(58 * STATE + ACTOR / 9, rel=0.03), "fam+fmal_plus unadapted"),
    "experts": (set(), pytest.approx(2 * ACTOR / 9, rel=0.1), "finetune"),
    "fmal": ({"fam"}, 78 * STATE, "fam"),
    "finetune": (set(), 0, None),
    "fam": ({"fam"}, 78 * STATE, None),
    "lm": (set(), 78 * STATE, "finetune"),
    "fm": ({"fm"}, 58 * STATE_WITH_FEATURES, None),
    "fm_lm": ({"fm"}, 58 * STATE_WITH_FEATURES, "fm"),
    "distill": ({"distill"}, 78 * STATE, None),
    "der": ({"logits"}, 80 * (12_288 + 60), None),
    "clear": ({"vtrace", "policy_cloning", "value_cloning"}, 3 * UNROLL, None),
    "ewc": ({"ewc"}, 4 * ACTOR, None),
    "online_ewc": ({"ewc"}, 2 * ACTOR, None),
    "gem": (set(), 78 * STATE, None),
    "agem": (set(), 78 * STATE, None),
    "l2": ({"l2"}, ACTOR + 4, None),
    "si": ({"si"}, 4 * ACTOR, None),
    "mas": ({"mas"}, 2 * ACTOR, None),
    "lwf": ({"teacher"}, ACTOR, None),
    "pnc": ({"distill", "ewc"}, 2 * AGENT + ADAPTERS + 2 * ACTOR, None),
    "packnet": (set(), 16 * 48 + 32 * 144 + 32 * 288 + 256 * 2048 + 2 * 4 * 16 * 257, None),
    "progressive": (set(), AGENT + ADAPTERS, None),
    "specialists": (set(), ACTOR, None),
    "fmal+ewc": ({"fam", "ewc"}, 4 * ACTOR + 102 * STATE, "fam+ewc"),
    "clear+lm": ({"vtrace", "policy_cloning", "value_cloning"}, UNROLL + 38 * STATE, "clear+lm unadapted"),
    OWN: ({"anchor"}, CNN, None),
}


@pytest.mark.parametrize(
    "method", [*METHODS, "fam+fmal_plus", "fmal+ewc", "clear+lm", OWN], ids=lambda text: text[-11:]
)
def test_each_method_trains_with_its_terms_within_the_budget(method, tmp_path):
    terms, kept, unadapted = EXPECTED[method]
    state, updates = run(tmp_path, f"method={method}", *FEW_STEPS, *ROOMY.get(method, ()))
    state.results.save(tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_text())
    metrics = {key: value for update in updates for key, value in update.items()}
    active = {
        key.removeprefix("train/loss_") for key, value in metrics.items() if key.startswith("train/loss_") and value
    }
    assert active == terms | {"objective", "critic", "entropy"}
    assert results["memory_bytes"] == kept
    assert results["memory_bytes"] <= results["config"]["memory"]["budget"] or method == "specialists"
    assert (results["unadapted"] or {}).get("method") == unadapted
    assert method != "fam+fmal_plus" or "consolidate.held_share" in results["unadapted"]["settings"]
    assert unadapted or results["final"] == results["returns"][-1]
    assert results["delivered"] == [[ANY, None], results["final"]]


@pytest.mark.parametrize(
    ("method", "row"),
    [("distill", 200 + 30 + 16), ("fmal", 200 + 30 + 16 + 128), ("fm", 200 + 30 + 16 + 4096), ("clear", 21 * 277)],
)
def test_with_compressed_frames_a_method_keeps_only_what_it_reads(method, row, tmp_path):
    words = [f"method={method}", "memory.frame_bytes=200", "memory.budget=20kB", "memory.selection=coverage"]
    words += FEW_STEPS
    finished, _ = run(tmp_path, *words)
    assert finished.results.memory_bytes % row == 0
    assert 20_000 - 2 * row < finished.results.memory_bytes <= 20_000
    assert experiment(tmp_path, *words).state.method.nbytes == finished.method.nbytes


@pytest.mark.parametrize(
    ("method", "frame_bytes", "marked"), [("der", 600, True), ("lm", 599, False), ("experts", 600, False)]
)
def test_runs_with_avif_frames_say_so_in_their_settings(method, frame_bytes, marked, tmp_path):
    built = experiment(tmp_path, f"method={method}", f"memory.frame_bytes={frame_bytes}")
    method, sequence = built.state.method, built.state.results.sequence
    assert method.describe(sequence)["settings"].get("memory.avif", False) is marked
    method.load_state_dict({key: value for key, value in method.state_dict().items() if key != "avif"})
    assert method.describe(sequence)["settings"].get("memory.avif", False) == (marked and "partly")


def test_a_specialist_is_untouched_by_other_tasks(tmp_path):
    finished, _ = run(tmp_path / "a", "method=specialists")
    run(tmp_path / "b", "method=specialists", "tasks=[bigfish,bossfight]")
    assert weights(tmp_path / "a/policies/bossfight.safetensors").equal(
        weights(tmp_path / "b/policies/bossfight.safetensors")
    )
    untrained, first, second, final = finished.results.evaluations
    assert final.train == [first.train[0], second.train[1]]
    assert first.train[1] == untrained.train[1]
    with pytest.raises(ValueError, match=r"one policy per task.*bossfight"):
        load_policy(tmp_path / "a")


def test_a_users_method_has_options_and_resumes_with_its_attributes(tmp_path):
    assert load_config([f"method={OWN}+lm", "custom.weight=5e-1"]).custom == {"weight": 0.5}
    with pytest.raises(ValueError, match=r"Did you mean custom\.weight"):
        load_config([f"method={OWN}", "custom.wieght=1"])
    finished, _ = run(tmp_path, f"method={OWN}", "tasks=starpilot")
    resumed = experiment(tmp_path, f"method={OWN}", "tasks=starpilot").state.method.parts["custom_method.py:AnchorCnn"]
    assert all(map(torch.equal, resumed.anchors, finished.agent.cnn.parameters(), strict=True))
    assert resumed.nbytes == CNN


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["method=ewc"], "at least 8,689,136"),
        (["method=clear", "clear.unroll=32"], "less than"),
        (["method=clear", "memory.budget=9k"], "one unroll"),
    ],
)
def test_a_method_that_cannot_fit_is_refused_before_training(tmp_path, words, message):
    with pytest.raises(ValueError, match=message):
        experiment(tmp_path, *words)


def test_a_users_method_that_delivers_and_names_its_terms_freely(tmp_path, store):
    (tmp_path / "mine.py").write_text("""
import copy, torch
from fmal_torchrl import AddedLoss
from fmal_torchrl.methods import Method

class Mine(Method):
    def loss(self, rl_loss, task):
        return AddedLoss(rl_loss, lambda: {"loss_l2(cnn)": torch.ones(())})

    def deliver(self, actor):
        return copy.deepcopy(actor)
""")
    results = train(tmp_path / "out", f"method={tmp_path}/mine.py:Mine+lm", "tasks=starpilot")
    assert results["unadapted"]["method"].endswith("Mine+lm unadapted")  # It is not what Mine alone delivers.
    assert store.get_run(results["mlflow_run_id"]).data.metrics["train/loss_l2_cnn_"] == 1


def test_what_a_method_does_to_the_weights_between_tasks_stays(tmp_path):
    (tmp_path / "mine.py").write_text("""
from fmal_torchrl.methods import Method

class Prune(Method):
    def remember(self, task, make_env):
        self.run.agent.hidden.weight.data.zero_()
""")
    finished, _ = run(tmp_path / "out", f"method={tmp_path}/mine.py:Prune", "tasks=starpilot")
    assert not finished.agent.hidden.weight.any()


def test_a_run_that_keeps_no_maps_and_changes_its_cnn_is_analysed(tmp_path, store):
    train(tmp_path, "method=fmal_plus", "memory.frame_bytes=200", "memory.budget=100kB", "analysis.states=4")
    measured = json.loads((tmp_path / "analysis/measures.json").read_text())["tasks"]["starpilot"]["train"]
    assert measured["drift"][1] < 0.1 < 1 < measured["drift"][0]
    assert measured["cka"][3] != measured["cka"][2]
