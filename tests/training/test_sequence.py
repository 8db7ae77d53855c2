import pytest
import torch

from fmal_torchrl.cli.overrides import load_config
from fmal_torchrl.training.sequence import Experiment

QUICK = ["preset=smoke", "steps_per_task=500", "eval.every=0", "eval.episodes=2", "adapt.steps=2"]


class Updates(list):
    def on_update(self, step, metrics):
        self.append(metrics)

    def on_activity(self, description):
        pass

    def on_evaluation(self, tasks, evaluation):
        pass


def run(*words):
    experiment, updates = Experiment(load_config([*QUICK, *words])), Updates()
    experiment.run([updates])
    return experiment, updates


def weights(*words):
    return torch.cat([parameter.flatten() for parameter in run(*words)[0].agent.parameters()])


def test_evaluation_and_recording_never_change_training():
    plain = weights("steps_per_task=1024", "method=finetune")
    assert weights("steps_per_task=1024", "fam.alpha=0", "eval.every=512", "eval.episodes=3").equal(plain)
    assert not weights("steps_per_task=1024").equal(plain)


def test_a_revisited_task_is_not_held_to_its_own_maps():
    experiment, updates = run("tasks=[starpilot,starpilot,dodgeball,starpilot]")
    assert [update["train/loss_fam"] > 0 for update in updates] == [False, False, True, True]
    assert experiment.method.memory.sizes == {"starpilot": 64, "dodgeball": 64}
    assert experiment.results.tasks == ["starpilot", "dodgeball"]
    assert [row.step for row in experiment.results.of_kind("after_task")] == [512, 1024, 1536, 2048]


@pytest.mark.parametrize("method", ["fmal", "finetune"])
@pytest.mark.parametrize(
    ("words", "redrawn"),
    [([], True), (["fresh_outputs=false"], False), (["tasks=[starpilot,{game:starpilot,start_level:5}]"], False)],
)
def test_output_layers_are_redrawn_when_the_game_changes(method, words, redrawn):
    experiment = Experiment(load_config([*QUICK, "ppo.lr=0", f"method={method}", *words]))
    before = {name: value.clone() for name, value in experiment.agent.state_dict().items()}
    experiment.run()
    changed = {name for name, value in experiment.agent.state_dict().items() if not value.equal(before[name])}
    assert changed == ({"policy_output.weight", "value_output.weight"} if redrawn else set())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_on_cuda(precision):
    experiment, updates = run("device=cuda", f"precision={precision}", "network=impala")
    assert next(experiment.agent.parameters()).is_cuda
    assert updates[-1]["train/loss_fam"] > 0
