"""Letting ``torch.compile`` through code that Dynamo cannot follow."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch._dynamo import nonstrict_trace


def traced_by_running[Function: Callable[..., Any]](function: Function) -> Function:
    """Under ``torch.compile``, runs ``function(actor, states, ...)`` once and puts its tensor operations in the graph.

    Hooks, function modes and ``autograd.grad`` then work as in eager mode. Arguments that are None must come last,
    and have that default.
    """

    @nonstrict_trace
    def on_tensors(actor: nn.Module, identity: int, entries: dict[str, Tensor], *arguments: Any) -> Any:
        states = TensorDict(entries).auto_batch_size_(1)
        return function(actor, states.unflatten_keys("/"), *arguments)

    @functools.wraps(function)
    def either(actor: nn.Module, states: TensorDictBase, *arguments: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return function(actor, states, *arguments)
        given = [argument for argument in arguments if argument is not None]  # Dynamo passes no None.
        # Dynamo sees only the actor's weights. Its identity keeps another actor from reusing this one's graph.
        return on_tensors(actor, id(actor), dict(states.flatten_keys("/").items()), *given)

    return cast(Function, either)
