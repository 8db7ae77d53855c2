"""Methods as users write them, through the recipe's Python door."""

import copy
import random
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from games import Cue, cnn
from quick import QUICK, TOY, Updates, weights
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.objectives import LossModule

from fmal_torchrl import AddedLoss, load_policy, recipe
from fmal_torchrl.config.reading import read_words
from fmal_torchrl.methods import Method, option
from fmal_torchrl.training.checkpoints import Checkpoints

pytestmark = pytest.mark.usefixtures("store", "no_picture")


def train(out, method, **options):
    tasks = [{"game": Cue, "task": task} for task in (0, 1)]
    return recipe.train(
        **read_words(QUICK + TOY) | {"tasks": tasks, "network": cnn, "method": method, "out": out} | options
    )


def test_the_hooks_run_in_the_documented_order_and_can_log(tmp_path, store, capsys):
    class Noting(Method):
        def begin_task(self, task):
            print("@begin")
            self.run.scratch.large = torch.zeros(10**6), object()

        def minibatch_terms(self, minibatch):
            print("@terms")
            self.run.log("rows", len(minibatch))
            return {}

        def before_step(self):
            print("@before")

        def after_step(self):
            print("@after")

        def observe(self, rollout):
            print("@observe")

        def conclude(self, actor, task, make_env):
            print("@conclude")
            return actor

        def remember(self, task, make_env):
            print("@remember")
            self.run.log("kept", 7)

        def deliver(self, actor):
            print("@deliver")
            return actor

    results = train(tmp_path, Noting, ppo={"minibatches": 1, "rollout_steps": 64, "epochs": 2})
    heard = [word[1:] for word in capsys.readouterr().out.split() if word[0] == "@"]
    assert heard == 2 * ["begin", *2 * ["terms", "before", "after"], "observe", "conclude", "remember", "deliver"]
    metrics = store.get_run(results.mlflow_run_id).data.metrics
    assert (metrics["train/method/rows"], metrics["train/method/kept"]) == (1024, 7)  # More than a chunk holds.
    assert (results.memory_bytes, results.over_budget) == (0, 0)


def test_changed_gradients_are_what_is_stepped(tmp_path):
    class Frozen(Method):
        def __init__(self, run):
            super().__init__(run)
            self.watched = list(run.agent.parameters())

        def before_step(self):
            for parameter in self.watched:
                parameter.grad.zero_()

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, Frozen, callbacks=[Updates(lambda _, updates: updates == 1)])
    assert train(tmp_path, Frozen).memory_bytes == 0  # After the resume, the list still holds the agent's own weights.
    assert weights(tmp_path / "stages/2.safetensors").equal(weights(tmp_path / "stages/0.safetensors"))


class Sinking(LossModule):
    def __init__(self):
        super().__init__()
        self.level = nn.Parameter(torch.zeros(()))

    def forward(self):
        return {"loss_level": self.level}


class Owning(Method):
    def __init__(self, run):
        super().__init__(run)
        self.depth, self.teacher = nn.Parameter(torch.zeros(())), copy.deepcopy(run.actor)

    def loss(self, rl_loss, task):
        return AddedLoss(rl_loss, Sinking())

    def minibatch_terms(self, minibatch):
        return {"loss_depth": self.depth, "loss_teacher": self.teacher(minibatch)["logits"].mean()}


def test_own_parameters_are_trained_across_a_resume_and_a_teacher_is_not(tmp_path):
    options = {"steps_per_task": 1024, "ppo.lr": 0.01, "ppo.max_grad_norm": 1e6, "memory.budget": "1MB"}
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, Owning, **options, callbacks=[Updates(lambda _, updates: updates == 1)])
    train(tmp_path, Owning, **options, callbacks=[updates := Updates()])
    # Under a constant gradient, each of a rollout's four steps of Adam is one learning rate long.
    assert [each["train/loss_depth"] for each in updates] == pytest.approx([-0.055, -0.095, -0.135], abs=1e-4)
    assert [each["train/loss_level"] for each in updates] == pytest.approx([-0.055, -0.015, -0.055], abs=1e-4)
    (state,) = Checkpoints(tmp_path).load()["method"]["parts"].values()
    assert not any(
        values.any() for name, values in state["teacher"]["saved"][2].items() if name.endswith("1.module.bias")
    )


def test_a_checkpoint_that_is_written_late_holds_the_state_of_its_own_step(tmp_path):
    class Counting(Method):
        def __init__(self, run):
            super().__init__(run)
            self.steps = torch.zeros(())

        def after_step(self):
            if self.steps.add_(1) == 6:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, Counting, steps_per_task=1024)
    stored = Checkpoints(tmp_path).load()
    assert (stored["step"], *(part["steps"]["saved"] for part in stored["method"]["parts"].values())) == (512, 4)


class Zero(Cue):
    def step(self, action):
        return self.frame, float(action == 0), True, False, {}


@pytest.mark.parametrize("how", ["remember", "wrap", "in place"])
def test_what_is_reported_is_the_policy_that_was_delivered(tmp_path, how):
    class Stubborn(Method):
        """Delivers a policy that always takes action 0."""

        def remember(self, task, make_env):
            if how == "remember":
                self.run.agent.policy_output.bias.data[0] = 1e3

        def deliver(self, actor):
            if how == "in place":
                self.run.agent.policy_output.bias.data[0] = 1e3
                return self.run.actor
            zero = TensorDictModule(torch.zeros_like, ["action"], ["action"])
            return TensorDictSequential(actor, zero) if how == "wrap" else actor

    results = train(tmp_path, Stubborn, tasks=[Zero], cycles=2, **{"eval.episodes": 64, "ppo.lr": 0})
    assert [each.train for each in (*results.deliveries, *results.of_kind("final"))] == [[1]] * 3
    first, second = (each.train[0] for each in results.of_kind("after_task"))
    assert first < 0.6
    assert second == (1 if how == "remember" else first)  # Only remembering may change the learner.
    if how == "wrap":
        with pytest.raises(ValueError, match="more than weights"):
            load_policy(tmp_path, network=cnn)
    else:
        assert load_policy(tmp_path, network=cnn).module[0][1].module.bias[0] == 1e3


class First(Method):
    options = {"weight": 1.0, "size": option(3, "How many.", low=1)}

    def observe(self, rollout):
        self.run.log("weight", self.run.config.custom["weight"])


class Second(First):
    options = {"weight": 2.0}


def test_two_methods_keep_their_options_of_one_name_apart(tmp_path):
    with pytest.raises(ValueError, match="Write custom.First.weight or custom.Second.weight"):
        train(tmp_path, [First, Second], custom={"weight": 5})
    with pytest.raises(ValueError, match="custom.size must be .* at least 1"):
        train(tmp_path, [First, Second], custom={"size": 0})
    train(tmp_path, [Second, First], custom={"first.weight": 5}, callbacks=[updates := Updates()])
    assert (updates[0]["train/method/First/weight"], updates[0]["train/method/Second/weight"]) == (5, 2)


def test_a_passed_budget_is_said_and_recorded(tmp_path, capsys):
    class Hoarding(Method):
        def remember(self, task, make_env):
            self.hoard = torch.zeros(20_001, dtype=torch.uint8)

    assert train(tmp_path, Hoarding).over_budget == 1
    assert capsys.readouterr().err.count("keeps 20,001 bytes, and memory.budget is 20,000") == 1


class Everything(Method):
    """Keeps what methods keep, and makes the second task depend on each."""

    def __init__(self, run):
        super().__init__(run)
        self.anchors, self.masks, self.teachers, self.buffer = [], {}, [], None
        self.counts, self.gains = defaultdict(int), {"a": nn.Parameter(torch.ones(7))}

    def remember(self, task, make_env):
        agent = self.run.agent
        agent.cnn.requires_grad_(False)
        self.anchors = [(each, each.detach().clone()) for each in agent.hidden.parameters()]
        self.masks = {agent.policy_output.weight: np.random.rand(3, 256) > random.random()}
        self.teachers.append(copy.deepcopy(self.run.actor))
        self.buffer = TensorDict(pixels=torch.randint(256, (4, 1, 6, 6)).byte(), batch_size=[4])
        self.recent, self.seen = deque([1, 2], maxlen=2), {task}

    def minibatch_terms(self, minibatch):
        self.counts[len(self.teachers)] += 1
        loss = self.gains["a"].square().sum()
        for teacher in self.teachers:
            self.recent.append(len(self.seen))
            logits = (actor(self.buffer[:2].copy())["logits"] for actor in (teacher, self.run.actor))
            loss = loss + sum(self.recent) * torch.dist(*logits) + sum(torch.dist(*pair) for pair in self.anchors)
        return {"loss_all": loss}

    def before_step(self):
        for parameter, mask in self.masks.items():
            parameter.grad *= torch.from_numpy(mask)


def test_a_continued_method_is_the_one_that_stopped(tmp_path):
    options = {"memory.budget": "1MB"}
    whole = train(tmp_path / "whole", Everything, **options, callbacks=[expected := Updates()])
    train(tmp_path / "one", Everything, **options, tasks=[{"game": Cue, "task": 0}])
    two = train(
        tmp_path / "two", Everything, **options, continue_from=tmp_path / "one", callbacks=[updates := Updates()]
    )
    assert weights(tmp_path / "two/policy.safetensors").equal(weights(tmp_path / "whole/policy.safetensors"))
    assert updates[0]["train/loss_all"] == expected[1]["train/loss_all"]
    actor, hidden = 4 * (40 + 145 * 256 + 3 * 257), 4 * 145 * 256
    assert two.memory_bytes == whole.memory_bytes == 2 * actor + hidden + 3 * 256 + 4 * 36 + 7 * 4


def test_what_would_go_wrong_unnoticed_is_said(tmp_path):
    class Careless(Method):
        def before_steps(self):
            pass

        def remember(self, task, make_env):
            self.head, self.anchors = nn.Linear(2, 2), copy.deepcopy(list(self.run.agent.parameters()))

    with pytest.warns(UserWarning) as said, pytest.raises(ValueError, match="self.anchors holds parameters that may"):
        train(tmp_path, Careless)
    text = " ".join(str(each.message) for each in said)
    assert "Did you mean before_step?" in text
    assert "creates the object in self.head" in text


def test_batch_statistics_do_not_depend_on_the_hooks(tmp_path):
    class Idle(Method):
        def minibatch_terms(self, minibatch):
            return {}

    options = {
        "network": lambda shape: cnn(shape).append(nn.BatchNorm2d(4)),
        "ppo": {"minibatches": 1, "rollout_steps": 64},
    }
    for name, method in {"plain": "finetune", "idle": Idle}.items():
        train(tmp_path / name, method, **options)
    assert weights(tmp_path / "plain/policy.safetensors").equal(weights(tmp_path / "idle/policy.safetensors"))
