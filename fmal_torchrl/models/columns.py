"""A network that reads the activations of frozen, earlier ones."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fmal_torchrl.core.checks import real_number, whole_number
from fmal_torchrl.core.modules import bytes_of, copy_of, device_of, evaluating
from fmal_torchrl.core.seeding import private_random_stream

DEFAULT_SCALE = 0.01
_JOINING = ContextVar("joining", default=False)


def is_joining() -> bool:
    """Whether lateral connections are watching ``conv2d``, which other kernels would escape."""
    return _JOINING.get()


class Adapter(nn.Module):
    """``scale * U relu(V h + c)``, where ``h`` is what the same layer reads in all earlier columns.

    ``V`` mixes channels, and ``U`` has the layer's own stride and kernel.
    """

    def __init__(self, width: int, weight: torch.Size, columns: int, scale: float) -> None:
        super().__init__()
        is_dense = len(weight) == 2
        inner = min(weight) if is_dense else width
        self.narrow = nn.Linear(columns * width, inner) if is_dense else nn.Conv2d(columns * width, inner, 1)
        self.weight = nn.Parameter(torch.empty((weight[0], inner) if is_dense else weight))
        nn.init.kaiming_uniform_(self.weight, nonlinearity="linear")
        self.scale = nn.Parameter(scale * torch.rand(weight[0], *[1] * (len(weight) - 2)))

    def forward(self, inputs: Sequence[Tensor], layer: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        joined = torch.cat(list(inputs), -1 if self.weight.ndim == 2 else -3)
        lateral = layer(self.narrow(joined).relu(), self.weight)
        return lateral * self.scale.to(lateral.dtype)


class _Joining(TorchFunctionMode):
    """Notes what each convolution and dense layer reads, and adds its lateral input. The first reads only the frame."""

    def __init__(self, adapters: Sequence[nn.Module] = (), earlier: Sequence[_Joining] = ()) -> None:
        super().__init__()
        self._adapters, self._earlier = adapters, earlier
        self.inputs: list[Tensor] = []
        self.shapes: list[tuple[int, torch.Size]] = []

    def run(self, column: Columns, *inputs: Tensor) -> Any:
        with _JOINING.set(True), self:
            return column.alone(*inputs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        return self._joined(func, result, *args, **kwargs or {}) if func in (F.conv2d, F.linear) else result

    def _joined(
        self, func: Any, result: Tensor, input: Tensor, weight: Tensor, bias: Any = None, *rest: Any, **options: Any
    ) -> Tensor:
        index = len(self.inputs)
        self.inputs.append(input if torch.is_grad_enabled() else input.clone())  # The network may overwrite it.
        self.shapes.append((input.shape[-1 if weight.ndim == 2 else -3], weight.shape))
        if not (index and self._earlier):
            return result
        inputs = [column.inputs[index] for column in self._earlier]
        return result + self._adapters[index - 1](inputs, lambda *operands: func(*operands, None, *rest, **options))


class Columns(nn.Module):
    """Its own layers are the newest column. Loading a state adds or drops earlier ones to fit.

    A subclass calls ``_drop_columns`` once it has made its layers.
    """

    earlier: Any
    adapters: Any

    def alone(self, *inputs: Tensor) -> Any:
        """What its own layers compute."""
        raise NotImplementedError

    def example(self) -> Sequence[Tensor]:
        raise NotImplementedError

    @property
    def column_bytes(self) -> int:
        """The size of the earlier columns and all lateral connections."""
        return bytes_of(self.earlier) + bytes_of(self.adapters)

    def forward(self, *inputs: Tensor) -> Any:
        return torch.compiler.disable(self._joined)(*inputs) if len(self.earlier) else self.alone(*inputs)

    def add_column(self, fresh: Self | None = None, *, base: Self | None = None, scale: float = DEFAULT_SCALE) -> None:
        """Freeze a copy of the newest column, and connect to it. Then make the optimiser anew, and a functional loss.

        Args:
            fresh: a newly built network, whose weights the new column starts from. By default it keeps its own.
            base: a network without earlier columns. A copy of it becomes the only earlier one, as in Progress &
                Compress.
            scale: each lateral input starts with a random factor up to this.
        """
        scale = real_number("scale", scale)
        if any(each is not None and len(each.earlier) for each in (fresh, base)):
            raise ValueError("fresh and base must be networks without earlier columns.")
        earlier = [] if base else list(self.earlier)
        self.earlier = nn.ModuleList()
        earlier.append(copy_of(base or self).requires_grad_(False))
        self._drop_columns()
        if fresh is not None:
            self.load_state_dict(fresh.state_dict())
        with torch.no_grad(), evaluating(self):
            (probe := _Joining()).run(self, *(each.to(device_of(self)) for each in self.example()))
        self.earlier.extend(earlier)
        self.adapters.extend(Adapter(*shapes, len(earlier), scale) for shapes in probe.shapes[1:])
        self.adapters.to(next(self.parameters()))

    def column(self, index: int) -> Self:
        """A copy, in evaluation mode, of the network as it was when this column was the newest."""
        index = whole_number("index", index, 0, len(self.earlier))
        view = copy_of([*self.earlier, self][index]).requires_grad_()  # Torch picks some kernels by this flag.
        view.earlier = copy_of(self.earlier[:index])
        return view

    def resize(self, earlier: int) -> None:
        """Make room for the state of a network with that many earlier columns."""
        if earlier != len(self.earlier):
            self._drop_columns()
            with private_random_stream(0):
                for _ in range(earlier):
                    self.add_column()

    def _joined(self, *inputs: Tensor) -> Any:
        passes: list[_Joining] = []
        with torch.no_grad(), evaluating(self.earlier):
            for column in self.earlier:
                passes.append(_Joining(column.adapters, passes.copy()))
                passes[-1].run(column, *inputs)
        return _Joining(self.adapters, passes).run(self, *inputs)

    def _drop_columns(self) -> None:
        self.earlier, self.adapters = nn.ModuleList(), nn.ModuleList()

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        paths = [key.removeprefix(prefix).split(".") for key in state_dict if key.startswith(prefix)]
        own = (key for key in self.state_dict() if not key.startswith(("earlier.", "adapters.")))
        if all(prefix + key in state_dict for key in own):  # A partial state says nothing of the columns.
            self.resize(len({path[1] for path in paths if path[0] == "earlier"}))
        super()._load_from_state_dict(state_dict, prefix, *rest)


class ProgressiveNetwork(Columns):
    """A progressive network (Rusu et al., 2016) whose first column is ``network``.

    Args:
        network: any module that runs the same convolutions and dense layers at every call.
        example: a batch of each of its inputs.
    """

    def __init__(self, network: nn.Module, *example: Tensor) -> None:
        super().__init__()
        self.network, self._example = network, example
        self._drop_columns()

    def alone(self, *inputs: Tensor) -> Any:
        return self.network(*inputs)

    def example(self) -> Sequence[Tensor]:
        return self._example
