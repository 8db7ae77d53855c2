"""The recipe's networks: a CNN, one hidden layer, and policy and value outputs."""

from collections.abc import Callable

import torch
from tensordict.nn import InteractionType, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import ProbabilisticActor

NUM_ACTIONS = 15
HIDDEN_UNITS = 256


class Conv3x3(nn.Conv2d):
    """Keeps the height and width. Unlike ``Conv2d``, it also takes bf16 in oneDNN's layout."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_mkldnn:
            return super().forward(input)
        assert self.bias is not None
        weight = self.weight.to(input.dtype).contiguous()
        return torch.mkldnn_convolution(input, weight, self.bias.to(input.dtype), (1, 1), (1, 1), (1, 1), 1)


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = Conv3x3(channels, channels), Conv3x3(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x.relu()).relu_()).add_(x)


def impala_layers() -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, channels in ((3, 16), (16, 32), (32, 32)):
        layers += [Conv3x3(inputs, channels), nn.MaxPool2d(3, stride=2, padding=1)]
        layers += [Residual(channels), Residual(channels)]
    return [*layers, nn.ReLU()]


def small_layers() -> list[nn.Module]:
    return [
        nn.Conv2d(3, 16, 4, stride=4),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.ReLU(inplace=True),
    ]


# Each turns a 64x64 frame into 32 channels of 8x8.
NETWORKS: dict[str, Callable[[], list[nn.Module]]] = {"impala": impala_layers, "small": small_layers}


class Cnn(nn.Sequential):
    """uint8 frames to feature maps, computed channels-last in the given precision.

    With ``on_onednn``, the IMPALA CNN works on oneDNN's own tensors, whose pooling is several times as fast as
    torch's on a CPU. Inner hooks, second derivatives, ``torch.func`` and ``torch.compile`` cannot use those.
    """

    precision = torch.float32
    on_onednn = False

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype != torch.uint8:
            raise TypeError(f"This network scales uint8 frames itself, but got {input.dtype}. Drop ToTensorImage.")
        frames = input.reshape(-1, *input.shape[-3:]) if input.ndim != 4 else input
        layout = torch.contiguous_format if self.on_onednn else torch.channels_last
        with _computing_in(self.precision, input):
            scaled = frames.to(self.precision, memory_format=layout).div_(255)
            features = super().forward(scaled.to_mkldnn()).to_dense() if self.on_onednn else super().forward(scaled)
        return features if input.ndim == 4 else features.reshape(input.shape[:-3] + features.shape[1:])


class Hidden(nn.Linear):
    """Feature maps to hidden units. These leave in float32, so that logits and values keep their digits."""

    precision = torch.float32

    def forward(self, input: Tensor) -> Tensor:
        with _computing_in(self.precision, input):
            return super().forward(input.movedim(-3, -1).flatten(-3)).relu_().float()


class Agent(nn.Module):
    """One network seen three ways: ``actor()``, ``critic()`` and ``collecting_policy()``.

    The critic reads the hidden units that the actor wrote, so that a loss needs one pass through the CNN.
    """

    def __init__(self, network: str, precision: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.network = network
        self.cnn = Cnn(*NETWORKS[network]())
        self.hidden = Hidden(32 * 8 * 8, HIDDEN_UNITS)
        self.cnn.precision = self.hidden.precision = precision
        self.policy_output = nn.Linear(HIDDEN_UNITS, NUM_ACTIONS)
        self.value_output = nn.Linear(HIDDEN_UNITS, 1)
        for layer in (*self.cnn.modules(), self.hidden):
            if isinstance(layer, nn.Conv2d | nn.Linear):
                # The IMPALA CNN starts as OpenAI's does; a plain ReLU stack needs the larger gain.
                _initialise(
                    layer,
                    nn.init.xavier_uniform_ if network == "impala" else nn.init.orthogonal_,
                    1.0 if network == "impala" else 2**0.5,
                )
        self.reset_outputs()
        self.to(memory_format=torch.channels_last)

    def reset_outputs(self) -> None:
        """Draw fresh policy and value layers: the policy is again close to uniform."""
        _initialise(self.policy_output, nn.init.orthogonal_, 0.01)
        _initialise(self.value_output, nn.init.orthogonal_, 1.0)

    def actor(self) -> ProbabilisticActor:
        logits = TensorDictSequential(
            TensorDictModule(nn.Sequential(self.cnn, self.hidden), ["pixels"], ["hidden"]),
            TensorDictModule(self.policy_output, ["hidden"], ["logits"]),
        )
        return ProbabilisticActor(
            logits,
            in_keys=["logits"],
            distribution_class=torch.distributions.Categorical,
            distribution_kwargs={"validate_args": False},
            default_interaction_type=InteractionType.RANDOM,
            return_log_prob=True,
        )

    def critic(self) -> TensorDictModule:
        return TensorDictModule(self.value_output, ["hidden"], ["state_value"])

    def value(self, pixels: Tensor) -> Tensor:
        return self.value_output(self.hidden(self.cnn(pixels)))

    def collecting_policy(self) -> TensorDictSequential:
        """Acts, and records only what the losses need."""
        return TensorDictSequential(
            self.actor(), self.critic(), selected_out_keys=["action", "action_log_prob", "logits", "state_value"]
        )


def _initialise(layer: nn.Conv2d | nn.Linear, scheme: Callable[..., Tensor], gain: float) -> None:
    scheme(layer.weight, gain=gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)


def _computing_in(precision: torch.dtype, like: Tensor) -> torch.autocast:
    return torch.autocast(like.device.type, torch.bfloat16, enabled=precision == torch.bfloat16)
