"""Action masks, so that every loss is about the policy that is played."""

import math

import torch
from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import Tensor
from torchrl.modules import QValueModule


def mask_illegal_actions(actor: TensorDictModuleBase, outputs: TensorDictBase) -> TensorDictBase:
    """Set the logits that the actor's distribution or its ``QValueModule`` rules out to minus infinity."""
    for module in actor.modules():
        if isinstance(module, QValueModule) and module.action_mask_key is not None:
            key, legal = module.action_value_key, outputs[module.action_mask_key]
        elif isinstance(module, ProbabilisticTensorDictModule):
            keys = dict(zip(module.dist_keys, module.in_keys, strict=True))
            given = module.distribution_kwargs | {name: outputs[keys[name]] for name in {"mask", "indices"} & {*keys}}
            key, legal = keys["logits"], given.get("mask")
            if given.get("indices") is not None:
                actions = torch.arange(outputs[key].shape[-1], device=outputs[key].device)
                legal = (given["indices"].unsqueeze(-1) == actions).any(-2)
                if given.get("padding_value") is not None:
                    legal &= actions != given["padding_value"]
        else:
            continue
        if legal is not None:
            outputs[key] = outputs[key].masked_fill(~legal.bool(), -math.inf)
    return outputs


def masked_like(stored_logits: Tensor, logits: Tensor) -> Tensor:
    """Logits that were stored raw, without the actions that are masked in ``logits``."""
    return stored_logits.detach().masked_fill(logits.isneginf(), -math.inf)
