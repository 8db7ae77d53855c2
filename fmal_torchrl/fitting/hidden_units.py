"""A policy's last hidden layer, which tells a student more about a state than the few logits do."""

import math
from collections.abc import Callable
from contextlib import ExitStack

from torch import Tensor, nn

from fmal_torchrl.objectives.attention import at_least_float32

_MOST_UNITS = 512  # A map between two layers grows with the square of their width.


def with_hidden_units[Result](
    policy: nn.Module, actions: int, states: int, call: Callable[[], Result]
) -> tuple[Result, Tensor]:
    """``call()``, and the input ``[states, units]`` of the last dense layer in it that had an output for each action.

    A policy without such a layer has no units. Of a wide one, evenly spaced units stand for all.
    """
    seen = [next(policy.parameters()).new_zeros(states, 0)]
    with ExitStack() as hooks:
        for layer in policy.modules():
            if isinstance(layer, nn.Linear) and layer.out_features == actions:
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)))
        result = call()
    units = next(each for each in reversed(seen) if each.shape[:-1] == (states,))
    return result, at_least_float32(units[:, :: max(1, math.ceil(units.shape[1] / _MOST_UNITS))])


class HiddenMatching(nn.Module):
    """Each state's squared distance to a teacher's units, as a share of the mean square of ``typical`` ones.

    A student that did not start as this teacher has other units. Given their number, they are compared through a
    linear map, which is fitted with the student.
    """

    def __init__(self, typical: Tensor, student_units: int | None = None) -> None:
        super().__init__()
        size = typical.square().sum(1).mean().sqrt()
        self._scale = math.sqrt(typical.shape[1]) / size.item() if size else 0.0
        self.map = None if student_units is None else nn.Parameter(typical.new_zeros(student_units, typical.shape[1]))

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        guess = student * self._scale if self.map is None else student @ self.map
        return (guess - teacher * self._scale).square().sum(1) / max(1, teacher.shape[1])
