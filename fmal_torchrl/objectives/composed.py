"""An RL loss with terms added to it, which can still be used as that loss."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictParams
from torch import Tensor, nn
from torchrl.objectives import LossModule


class ComposedLoss(LossModule):
    """Passes settings, keys and the value estimator through to ``rl_loss`` and the other inner losses."""

    def __init__(self, rl_loss: LossModule) -> None:
        super().__init__()
        self.rl_loss = rl_loss
        self._has_update_associated = rl_loss._has_update_associated

    def set_keys(self, **kwargs: NestedKey | None) -> None:
        self.rl_loss.set_keys(**kwargs)

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> ComposedLoss:
        self.rl_loss.make_value_estimator(value_type, **hyperparams)
        return self

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """With the RL loss's target parameters, which is where TorchRL's target updaters look for them."""
        yield from super().named_children()
        yield from ((name, child) for name, child in self.rl_loss.named_children() if name.startswith("target_"))

    def children(self) -> Iterator[nn.Module]:
        return (child for _, child in super().named_children())

    @staticmethod
    def _joined(terms: TensorDictBase, added: Mapping[str, Tensor]) -> TensorDictBase:
        if repeated := [name for name in added.keys() if name in terms]:  # noqa: SIM118
            raise KeyError(f"Two losses return {repeated[0]!r}, and one would replace the other. Rename or drop one.")
        return terms.update(added)

    def _with_added(self, terms: TensorDictBase, added: Mapping[str, Tensor]) -> TensorDictBase:
        """As ``_joined``, for terms that a user has named."""
        if (added := dict(added)) and not any(name.startswith("loss") for name in added):
            raise KeyError(f"None of {list(added)} would be trained on. Start the name of a loss with 'loss_'.")
        return self._joined(terms, added)

    def __setattr__(self, name: str, value: Any) -> None:
        # Without this, scheduling `loss.entropy_coeff = 0` would set an attribute that nothing reads.
        owners = [self.rl_loss] if name == "loss_mask_key" else self._parts_with(name)
        for part in reversed(owners):
            setattr(part, name, value)
        if not owners:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        owners = self._parts_with(name)
        return getattr(owners[0], name) if owners else super().__getattr__(name)

    def _parts_with(self, name: str) -> list[LossModule]:
        """The inner losses that have a public setting of this name."""
        parts = self.__dict__.get("_modules", {})
        if name.startswith("_") or name == "training" or name in parts:
            return []
        owners = [
            part
            for part in parts.values()
            if any(name in held for held in (vars(part), part._buffers, part._modules))
            or (isinstance(part, ComposedLoss) and part._parts_with(name))
        ]
        return owners[-1:] if name == "alpha" else owners  # An inner loss may have an alpha of its own.

    def __deepcopy__(self, memo: dict[int, Any]) -> ComposedLoss:
        # TensorDictParams ignores the memo when copied, which would give a functional loss parameters that
        # its networks, and the added loss, no longer share.
        for module in self.modules():
            if isinstance(module, TensorDictParams) and id(module) not in memo:
                leaves = {key: copy.deepcopy(leaf, memo) for key, leaf in module.items(True, True)}
                memo[id(module)] = TensorDictParams(TensorDict(leaves, module.batch_size), no_convert=True)
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        # Unlike __dict__, this leaves out what compile() made, which would go on running the original.
        duplicate.__dict__.update(copy.deepcopy(nn.Module.__getstate__(self), memo))
        return duplicate

    @property
    def functional(self) -> bool:
        return self.rl_loss.functional

    @property
    def tensor_keys(self) -> Any:
        return self.rl_loss.tensor_keys

    @property
    def loss_mask_key(self) -> NestedKey | None:
        return self.rl_loss.loss_mask_key

    @property
    def value_estimator(self) -> Any:
        return self.rl_loss.value_estimator

    @property
    def in_keys(self) -> list[NestedKey]:
        return self.rl_loss.in_keys

    @property
    def _out_keys(self) -> list[NestedKey]:
        return [key for part in self.children() for key in getattr(part, "out_keys", ())]

    @property
    def out_keys(self) -> list[NestedKey]:
        return self.__dict__.get("_out_keys_apparent", self._out_keys)

    @out_keys.setter
    def out_keys(self, keys: list[NestedKey]) -> None:
        self._out_keys_apparent = list(keys)


class AddedLoss(ComposedLoss):
    """An RL loss plus terms that do not depend on its batch.

    Args:
        rl_loss: any loss module, a composed one included.
        terms: a loss module or function, called with no argument. It returns weighted scalars named ``loss_*``,
            beside any diagnostics, or nothing.
    """

    def __init__(self, rl_loss: LossModule, terms: Callable[[], Mapping[str, Tensor]]) -> None:
        super().__init__(rl_loss)
        LossModule.__setattr__(self, "terms", terms)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._with_added(self.rl_loss(tensordict), self.terms())
