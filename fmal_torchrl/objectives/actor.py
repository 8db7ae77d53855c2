"""Running a user's actor on stored states."""

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import Tensor, distributions
from torch.nn.attention import SDPBackend, sdpa_kernel
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import DistributionalQValueModule, QValueModule

from fmal_torchrl.core.frames import to_device, unpack_frames
from fmal_torchrl.core.modules import (
    device_of,
    evaluating,
    plain_modes,
    refuse_recurrent,
    require_keys,
    usable_by_autograd,
)
from fmal_torchrl.objectives.attention import attention_map
from fmal_torchrl.objectives.compiling import traced_by_running
from fmal_torchrl.objectives.features import tracking_features
from fmal_torchrl.objectives.masks import mask_illegal_actions


def find_logits_key(actor: TensorDictModuleBase) -> NestedKey:
    """The key under which the actor writes raw logits or action values. Refuses actors without discrete actions."""
    if not isinstance(actor, TensorDictModuleBase):
        raise TypeError(
            f"The actor must be a TensorDict module, not {type(actor).__name__}. Wrap a plain network as "
            "TensorDictModule(network, in_keys=['pixels'], out_keys=['logits'])."
        )
    refuse_recurrent(actor)
    for module in actor.modules():
        if isinstance(module, DistributionalQValueModule):
            raise ValueError("FMAL needs one value per action, not a distribution of values. Use a QValueActor.")
        if isinstance(module, QValueModule):
            return module.action_value_key
        if isinstance(module, ProbabilisticTensorDictModule):
            parameters = dict(zip(module.dist_keys, module.in_keys, strict=True))
            kind = module.distribution_class
            discrete = not isinstance(kind, type) or issubclass(
                kind, distributions.Categorical | distributions.OneHotCategorical
            )
            if not discrete or "logits" not in parameters:
                raise ValueError(
                    f"FMAL needs discrete actions drawn from raw logits, but the actor builds "
                    f"{getattr(kind, '__name__', kind)} from {list(parameters)}. Use Categorical or "
                    "OneHotCategorical with in_keys=['logits'], and discretise continuous actions."
                )
            return parameters["logits"]
    return "logits"


def actor_outputs(actor: TensorDictModuleBase, states: TensorDictBase) -> TensorDictBase:
    """All that the actor writes before it draws an action, on a flat batch that is left untouched.

    The logit of an action that the actor's mask rules out is minus infinity.
    """
    require_keys(states, actor.in_keys)
    weights = next(actor.parameters())
    device = weights.device
    inputs = unpack_frames(to_device(states, device), weights.dtype).select(*actor.in_keys)
    inputs = inputs.apply(usable_by_autograd)
    if all(parameter.is_contiguous() for parameter in actor.parameters()):
        # A network that did not ask for channels-last may flatten with view().
        inputs = inputs.apply(Tensor.contiguous)
    with (
        evaluating(actor),
        torch.autocast(device.type, enabled=False),
        set_exploration_type(ExplorationType.DETERMINISTIC),
    ):
        return mask_illegal_actions(actor, getattr(actor, "get_dist_params", actor)(inputs))


@traced_by_running
def actor_logits(actor: TensorDictModuleBase, states: TensorDictBase, logits_key: NestedKey) -> Tensor:
    """The actor's logits ``[B, n]`` on a flat batch of stored states."""
    logits = actor_outputs(actor, states).get(logits_key, None)
    if logits is None:
        raise KeyError(
            f"The actor wrote no {logits_key!r}; it wrote {actor.out_keys}. Have it write raw logits under that "
            "key, or wrap it in a ProbabilisticActor that reads them."
        )
    return logits


@traced_by_running
def actor_feature_maps(
    actor: TensorDictModuleBase, states: TensorDictBase, logits_key: NestedKey, layer: str | None = None
) -> tuple[list[Tensor], Tensor]:
    """The feature maps up to the CNN's output, and the logits, always with the graph that joins them."""
    with (
        plain_modes(device_of(actor)),
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),  # The fused kernels of self-attention have no second derivative.
        tracking_features(actor, layer) as tracker,
    ):
        logits = actor_logits(actor, states, logits_key)
    return tracker.maps, logits


@traced_by_running
def actor_attention(
    actor: TensorDictModuleBase, states: TensorDictBase, action: Tensor, logits_key: NestedKey, layer: str | None = None
) -> tuple[Tensor, Tensor]:
    """The actor's attention maps for ``action`` on a flat batch of stored states, and its logits."""
    maps, logits = actor_feature_maps(actor, states, logits_key, layer)
    return attention_map(maps[-1], logits, action.to(logits.device)), logits
