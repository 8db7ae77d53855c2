"""Telling a method's own parameters from its frozen copies of the agent's."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves

from fmal_torchrl.models.agent import Cnn, Hidden, Output


def new_parameters(attributes: Mapping[str, Any], agent: nn.Module) -> list[nn.Parameter]:
    """Of the parameters and modules in these attributes, apart from the agent's layers and copies of them."""
    found, agents = [], set(agent.parameters())
    for name, value in attributes.items():
        for leaf in tree_leaves(value):
            if isinstance(leaf, nn.Module):
                layers = (part for part in leaf.modules() if isinstance(part, Cnn | Hidden | Output))
                copied = {parameter for layer in layers for parameter in layer.parameters()}
                found += [parameter for parameter in leaf.parameters() if parameter not in copied]
            elif isinstance(leaf, nn.Parameter) and leaf.requires_grad and leaf not in agents:
                if leaf is not value and any(leaf.shape == each.shape for each in agents):
                    raise ValueError(
                        f"self.{name} holds parameters that may be copies of the agent's. If they are, keep "
                        "weights.detach().clone(). To train them, use nn.ParameterList or trained_parameters()."
                    )
                found.append(leaf)
    return found
