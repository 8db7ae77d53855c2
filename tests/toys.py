"""Actors as users write them, and an environment whose frames tell where they came from."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.nn import functional as F
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.modules import MLP, ConvNet, ProbabilisticActor, ValueOperator

from fmal_torchrl import TaskMemory

SHAPE = (3, 12, 10)
ACTIONS = 4


class FunctionalNet(nn.Module):
    """Its feature map is the output of no module, and is flattened channels-last."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 5, 3, stride=2)
        self.branch = nn.Conv2d(5, 5, 3, padding=1)
        self.unused = nn.Conv2d(5, 5, 1)
        self.hidden = nn.Linear(5 * 5 * 4, 16)
        self.output = nn.Linear(16, ACTIONS)

    def features(self, x):
        x = self.stem(x)
        return torch.tanh(x + self.branch(F.relu(x)))

    def head(self, features):
        return self.output(torch.tanh(self.hidden(features.permute(0, 2, 3, 1).contiguous().flatten(1))))

    def forward(self, x):
        return self.head(self.features(x))


def convnet(outputs=ACTIONS):
    return nn.Sequential(ConvNet(3, num_cells=[6, 5], kernel_sizes=3), MLP(5 * 8 * 6, outputs, num_cells=[32]))


def tiny_net():
    return nn.Sequential(nn.Conv2d(3, 2, (3, 4), (3, 2)), nn.ReLU(), nn.Flatten(), nn.Linear(32, ACTIONS))


def batch_norm_net():
    cnn = [nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*cnn, nn.Flatten(), nn.Dropout(0.5), nn.Linear(100, 32), nn.ReLU(), nn.Linear(32, ACTIONS))


def pooled_net():
    cnn = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*cnn, nn.Conv2d(32, 16, 1), nn.ReLU(), nn.Flatten(), nn.Linear(16, ACTIONS))


class PermutingNet(FunctionalNet):
    """Goes channels-last and back in the middle of its CNN, and ends there too."""

    def __init__(self):
        nn.Module.__init__(self)
        self.stem = nn.Conv2d(3, 5, 3, stride=2)
        self.norm = nn.LayerNorm(5)
        self.pointwise = nn.Linear(5, 5)
        self.hidden = nn.Linear(5 * 5 * 4, 16)
        self.output = nn.Linear(16, ACTIONS)

    def features(self, x):
        x = self.stem(x)
        x = x + self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.pointwise(x.transpose(1, 3)).tanh().transpose(1, 3)


class TwoBranchNet(nn.Module):
    """Flattens with view(), which fails on channels-last maps."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Conv2d(3, 2, 3, stride=2), nn.Conv2d(3, 2, 3, stride=2)
        self.dense = MLP(80, ACTIONS, num_cells=[32])

    def forward(self, x):
        return self.dense(torch.cat([branch(x).relu().view(len(x), -1) for branch in (self.left, self.right)], 1))


NETWORKS = [convnet, FunctionalNet, PermutingNet, TwoBranchNet, batch_norm_net, pooled_net]


def make_actor(network=None, distribution=torch.distributions.Categorical):
    module = TensorDictModule(convnet() if network is None else network, ["pixels"], ["logits"])
    return ProbabilisticActor(module, in_keys=["logits"], distribution_class=distribution, return_log_prob=True)


def make_critic():
    return ValueOperator(convnet(1), in_keys=["pixels"])


def random_states(count):
    pixels = torch.randint(256, (count, *SHAPE)) / 255
    return TensorDict(pixels=pixels, action=torch.randint(ACTIONS, (count,)), batch_size=[count])


def filled_memory(actor, sizes, **options):
    memory = TaskMemory(max(sizes.values()))
    for task, size in sizes.items():
        memory.add_task(actor, random_states(size), task, **options)
    return memory


def perturb(module, scale=0.1):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(scale * torch.randn_like(parameter))


class ClockEnv(EnvBase):
    """Game i always plays level `levels[i]` for `lengths[i]` steps worth 1 each. Frames show level and time."""

    def __init__(self, lengths, levels=None):
        count = len(lengths)
        super().__init__(batch_size=[count])
        self.lengths = torch.tensor(lengths)
        self.levels = torch.arange(count) if levels is None else torch.tensor(levels)
        self.time = torch.zeros(count, dtype=torch.long)
        self.observation_spec = Composite(
            pixels=Bounded(0, 1, (count, *SHAPE)), level=Unbounded((count,), dtype=torch.long), shape=[count]
        )
        self.action_spec = Categorical(ACTIONS, (count,))
        self.reward_spec = Unbounded((count, 1))

    def _observe(self):
        pixels = torch.zeros(len(self.time), *SHAPE)
        pixels[:, 0], pixels[:, 1] = self.levels[:, None, None] / 255, self.time[:, None, None] / 255
        return TensorDict(pixels=pixels, level=self.levels.clone(), batch_size=self.batch_size)

    def _reset(self, tensordict):
        mask = None if tensordict is None else tensordict.get("_reset", None)
        self.time[slice(None) if mask is None else mask.squeeze(1)] = 0
        return self._observe()

    def _step(self, tensordict):
        self.time += 1
        done = (self.time == self.lengths).unsqueeze(1)
        return self._observe().update({"reward": torch.ones(done.shape), "done": done, "terminated": done.clone()})

    def _set_seed(self, seed):
        pass


def level_and_time(rows):
    return rows["pixels"][:, 0, 0, 0].long(), rows["pixels"][:, 1, 0, 0].long()


def scripted(actions):
    """A policy that plays the given actions, one row a step."""
    rows = iter(actions)
    return TensorDictModule(lambda: next(rows), [], ["action"])
