"""The recipe's agent: a CNN, one hidden layer, and policy and value outputs."""

from collections.abc import Callable

import torch
from tensordict.nn import InteractionType, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import ProbabilisticActor

from fmal_torchrl.core.modules import copy_of, device_of, evaluating
from fmal_torchrl.core.spaces import Shape, Spaces
from fmal_torchrl.core.user_code import is_address
from fmal_torchrl.models.cnns import find_network
from fmal_torchrl.models.columns import Columns, is_joining
from fmal_torchrl.models.onednn import is_looked_into, run_on_onednn


class Cnn(nn.Sequential):
    """uint8 frames to feature maps, computed channels-last in the given precision.

    With ``on_onednn``, it works on oneDNN's own tensors instead. See :mod:`fmal_torchrl.models.onednn`.
    """

    precision = torch.float32
    on_onednn = gives_feature_map = False

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype != torch.uint8:
            raise TypeError(f"This network scales uint8 frames itself, but got {input.dtype}. Drop ToTensorImage.")
        frames = input.reshape(-1, *input.shape[-3:]) if input.ndim != 4 else input
        on_onednn = self.on_onednn and not is_looked_into(self) and not is_joining()
        layout = torch.contiguous_format if on_onednn else torch.channels_last
        with _computing_in(self.precision, input):
            # Rearranging bytes and then casting them takes half the time of doing both at once.
            scaled = frames.contiguous(memory_format=layout).to(self.precision, memory_format=layout).div_(255)
            features = run_on_onednn(super().forward, scaled) if on_onednn else super().forward(scaled)
        return features if input.ndim == 4 else features.reshape(input.shape[:-3] + features.shape[1:])


class Hidden(nn.Linear):
    """Feature maps to hidden units. These leave in float32, so that logits and values keep their digits."""

    precision = torch.float32

    def forward(self, input: Tensor) -> Tensor:
        with _computing_in(self.precision, input):
            return super().forward(input.movedim(-3, -1).flatten(-3)).relu_().float()


class Output(nn.Linear):
    """The policy's or the value's last layer."""


class Agent(Columns):
    """One network seen three ways: ``actor()``, ``critic()`` and ``act()``.

    The critic reads the hidden units that the actor wrote, so that a loss needs one pass through the CNN.
    """

    def __init__(
        self, network: str, spaces: Spaces, precision: torch.dtype = torch.float32, *, to_be_loaded: bool = False
    ) -> None:
        super().__init__()
        self.network, self.spaces, design = network, spaces, find_network(network)
        body, is_users = design.cnn(spaces.frame), is_address(network)
        if not isinstance(body, nn.Module):
            raise ValueError(f"network={network} must return a torch.nn.Module, not {type(body).__name__}.")
        self.cnn = Cnn(body) if is_users else Cnn(*body.children())
        self.cnn.gives_feature_map = is_users
        self.hidden = Hidden(_count_features(network, body, spaces.frame), design.hidden_units)
        self.policy_output = Output(design.hidden_units, spaces.actions)
        self.value_output = Output(design.hidden_units, 1)
        for layer in (*(() if is_users else self.cnn.modules()), self.hidden):
            if isinstance(layer, nn.Conv2d | nn.Linear) and not to_be_loaded:  # An orthogonal draw is slow.
                _initialise(layer, design.scheme, design.gain)
        self.reset_outputs()
        self._drop_columns()
        self.compute_in(precision)
        self.to(memory_format=torch.channels_last)

    def compute_in(self, precision: torch.dtype) -> None:
        for layer in self.modules():
            if isinstance(layer, Cnn | Hidden):
                layer.precision = precision

    def fresh(self) -> Agent:
        """An untrained network of the same design."""
        return Agent(self.network, self.spaces, self.cnn.precision).to(device_of(self))

    def bytes_with(self, earlier: int) -> int:
        """What ``column_bytes`` would be with that many earlier columns."""
        (grown := copy_of(self)).resize(earlier)
        return grown.column_bytes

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
            TensorDictModule(self, ["pixels"], ["logits", "value"]) if len(self.earlier) else logits,
            in_keys=["logits"],
            distribution_class=torch.distributions.Categorical,
            distribution_kwargs={"validate_args": False},
            default_interaction_type=InteractionType.RANDOM,
            return_log_prob=True,
        )

    def critic(self) -> TensorDictModule:
        layer, key = (nn.Identity(), "value") if len(self.earlier) else (self.value_output, "hidden")
        return TensorDictModule(layer, [key], ["state_value"])

    def alone(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(self.cnn(*inputs))
        return self.policy_output(hidden), self.value_output(hidden)

    def example(self) -> list[Tensor]:
        return [torch.zeros(1, *self.spaces.frame, dtype=torch.uint8)]

    def value(self, pixels: Tensor) -> Tensor:
        return self(pixels)[1]

    def act(self, pixels: Tensor) -> dict[str, Tensor]:
        """Samples actions, and gives what the losses need of this moment."""
        logits, value = self(pixels)
        choice = torch.distributions.Categorical(logits=logits, validate_args=False)
        action = choice.sample()
        return {"action": action, "action_log_prob": choice.log_prob(action), "logits": logits, "state_value": value}


def _count_features(network: str, cnn: nn.Module, frame: Shape) -> int:
    try:
        with torch.no_grad(), evaluating(cnn):
            features = cnn(torch.zeros(2, *frame))
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"network={network} cannot take frames {frame}: {error}. See network= and resize=.") from error
    if not isinstance(features, Tensor) or features.ndim != 4 or len(features) != 2:
        found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise ValueError(
            f"network={network} must map frames [B, C, H, W] to features [B, K, H', W'], and for B=2 it gave {found}. "
            "Leave out the flattening and the dense layers, which the recipe adds."
        )
    return features[0].numel()


def _initialise(layer: nn.Conv2d | nn.Linear, scheme: Callable[..., Tensor], gain: float) -> None:
    scheme(layer.weight, gain=gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)


def _computing_in(precision: torch.dtype, like: Tensor) -> torch.autocast:
    return torch.autocast(like.device.type, torch.bfloat16, enabled=precision == torch.bfloat16)
