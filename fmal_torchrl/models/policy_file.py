"""Saving and loading the recipe's networks, by the names of their layers."""

import os
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type

from fmal_torchrl.core.checks import choice
from fmal_torchrl.core.files import read_tensors, write_tensors
from fmal_torchrl.core.modules import device_of, evaluating
from fmal_torchrl.core.seeding import private_random_stream
from fmal_torchrl.core.spaces import Spaces
from fmal_torchrl.core.user_code import address_for, giving, identity, is_address
from fmal_torchrl.memory.experts import RoutedActor
from fmal_torchrl.memory.router import Router
from fmal_torchrl.models.agent import Agent, Cnn

FORMAT_VERSION = 4
_FORMAT_1 = {"frame": [3, 64, 64], "actions": 15, "whole": True}
_PROBES = 32


def stage_file(out: Path, tasks_trained: int) -> Path:
    """Where a run keeps its learner from after that many tasks."""
    return out / f"stages/{tasks_trained}.safetensors"


def boundary_file(out: Path, tasks_trained: int) -> Path:
    """Where it keeps the policy that it delivered then."""
    return out / f"delivered/{tasks_trained}.safetensors"


def delivered_file(out: Path, task: str | None) -> Path:
    """The task's own final policy if the run delivered one for each task, and otherwise ``out``."""
    own = {file.stem.lower(): file for file in sorted(out.glob("policies/*.safetensors"))}
    if own and task is None:
        raise ValueError(f"The run in {out} delivered one policy per task. Pass task= one of: {', '.join(own)}.")
    return own[choice("task", task, own)] if own else out


def behaviour(policy: TensorDictModuleBase, spaces: Spaces) -> Tensor:
    """A policy's logits and sampled action on a few fixed frames, which are equal for equal policies."""
    with private_random_stream(0), torch.no_grad(), evaluating(policy), set_exploration_type(ExplorationType.RANDOM):
        pixels = _probes(spaces.frame).to(device_of(policy), copy=True)
        played = policy(TensorDict(pixels=pixels, batch_size=[_PROBES]))
    return torch.cat([played[key].view(_PROBES, -1).float().cpu() for key in ("logits", "action") if key in played], 1)


@lru_cache(1)
def _probes(frame: tuple[int, ...]) -> Tensor:
    """Files hold logits on these frames, so they must never change."""
    brightest = 2 ** (1 + torch.arange(_PROBES).view(-1, 1, 1, 1) % 8)  # Symbolic frames are dark.
    return (torch.randint(256, (_PROBES, *frame), generator=torch.Generator().manual_seed(0)) % brightest).byte()


def save_policy(policy: Agent | TensorDictModuleBase, agent: Agent, path: Path) -> None:
    """Write ``agent``, a policy made from its actor, or a routed one whose experts are such policies."""
    details: dict[str, Any] = {"network": identity(agent.network), **vars(agent.spaces)}
    if isinstance(policy, RoutedActor):
        weights, details["experts"] = policy.router.state_dict(prefix="router."), []
        for index, (task, expert) in enumerate(zip(policy.tasks, policy.experts, strict=True)):
            own, checks = _weights_and_checks(expert, agent)
            weights |= {f"experts.{index}.{name}": values for name, values in own.items()}
            details["experts"].append(checks | {"task": task})
        checks = {"whole": all(each["whole"] for each in details["experts"])}
    else:
        weights, checks = _weights_and_checks(policy, agent)
    write_tensors(path, "policy", FORMAT_VERSION, weights, **details, **checks)


def _weights_and_checks(policy: Any, agent: Agent) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Whether those weights are all that the policy does, and for a user's CNN, logits to recognise it by."""
    played = behaviour(policy.actor() if isinstance(policy, Agent) else policy, agent.spaces)
    with private_random_stream(0):
        twin = Agent(agent.network, agent.spaces, to_be_loaded=True)
    try:
        layers = _by_name(policy)
        twin.resize(len(getattr(layers, "earlier", ())))
        # As attributes, pruned and parametrised weights are the values in effect.
        weights = {name: attrgetter(name)(layers) for name in twin.state_dict() if name.partition(".")[0] in layers}
        twin.load_state_dict(twin.value_output.state_dict(prefix="value_output.") | weights)
    except AttributeError, RuntimeError:
        return policy.state_dict(), {"whole": False}
    checks = {"logits": behaviour(twin.actor(), agent.spaces)[:, :-1].tolist()} if is_address(agent.network) else {}
    twin.compute_in(agent.cnn.precision)
    twin.cnn.on_onednn = agent.cnn.on_onednn
    replayed = behaviour(twin.to(device_of(agent)).actor(), agent.spaces)
    is_same = replayed.shape == played.shape and replayed.allclose(played, 1e-4, 1e-6, equal_nan=True)
    return weights, {**checks, "whole": is_same}


def is_whole(path: Path) -> bool:
    """Whether the file holds all that its policy did."""
    return _read_policy(path)[1]["whole"]


def stored_design(path: Path) -> tuple[str, Spaces]:
    details = _read_policy(path)[1]
    return details["network"], _spaces(details)


def read_weights(path: Path) -> dict[str, Tensor]:
    return _read_policy(path)[0]


def load_actor(
    path: Path,
    placed: Callable[[Agent], Agent],
    network: str | None = None,
    weights_only: bool = False,
    edited: bool = False,
) -> TensorDictModuleBase:
    """The policy in a file, with each network as ``placed`` returns it. An ``edited`` CNN may give other logits."""
    tensors, details = _read_policy(path)
    experts = _experts(tensors, details)
    actors = [
        placed(_agent(path, *stored, network, weights_only, edited)).actor()
        for stored in experts.values() or [(tensors, details)]
    ]
    return RoutedActor(Router(_under("router.", tensors)), actors, list(experts)) if experts else actors[0]


def _agent(
    path: Path,
    tensors: dict[str, Tensor],
    details: dict[str, Any],
    network: str | None,
    weights_only: bool,
    edited: bool,
) -> Agent:
    if not (details["whole"] or weights_only):
        raise ValueError(
            f"The method changed more than weights in the policy of {path}, and a file holds no code. "
            "load_policy(..., weights_only=True) gives the plain network with those weights."
        )
    if is_address(stored := details["network"]) and not is_address(network or ""):
        raise ValueError(
            f"The policy in {path} has the CNN {stored}, and opening a file never imports code. Name it: "
            f"load_policy(..., network={stored!r})"
        )
    with private_random_stream(0):
        agent = Agent(network if network and is_address(stored) else stored, spaces := _spaces(details))
    try:
        agent.load_state_dict(agent.value_output.state_dict(prefix="value_output.") | tensors)
    except RuntimeError as error:
        raise ValueError(f"The weights in {path} do not fit network={agent.network}: {error}") from error
    if "logits" in details and not edited:
        saved = torch.tensor(details["logits"])
        if not behaviour(agent.actor(), spaces)[:, :-1].allclose(saved, atol=1e-3 * saved.abs().max().item()):
            raise ValueError(f"network={network} takes the weights in {path}, but computes other logits with them.")
    return agent


def load_policy(
    path: str | os.PathLike[str],
    device: torch.device | str = "cpu",
    *,
    task: str | None = None,
    network: str | Callable[..., nn.Module] | None = None,
    weights_only: bool = False,
) -> TensorDictModuleBase:
    """The actor that a run delivered, from the run's folder, or the one in any policy file.

    It reads uint8 ``pixels`` and writes ``logits`` and a sampled ``action``, in float32 and in evaluation mode.

    Args:
        path: the folder or the file.
        device: where the actor is put.
        task: for a method that is told the task, its name in the results. Other runs play all tasks with one policy.
        network: for a run on a CNN of your own, that ``file.py:name`` or the callable itself.
        weights_only: open a policy in which the method changed more than weights, without those changes.
    """
    given: dict[str, Any] = {}
    address = address_for(network, given) if callable(network) else network
    file = delivered_file(Path(path).expanduser(), task)
    with giving(given):
        return load_actor(file, lambda agent: agent.to(device), address, weights_only).eval()


def _read_policy(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, details = read_tensors(path, "policy", FORMAT_VERSION)
    return tensors, _FORMAT_1 | details


def _spaces(details: dict[str, Any]) -> Spaces:
    return Spaces(tuple(details["frame"]), details["actions"])


def _experts(
    tensors: dict[str, Tensor], details: dict[str, Any]
) -> dict[Any, tuple[dict[str, Tensor], dict[str, Any]]]:
    """By task, each as if it had a file of its own."""
    listed = enumerate(details.get("experts", ()))
    return {each["task"]: (_under(f"experts.{index}.", tensors), details | each) for index, each in listed}


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): values for name, values in tensors.items() if name.startswith(prefix)}


def _by_name(policy: nn.Module) -> nn.ModuleDict:
    """The layers under the names that an agent gives them, however TorchRL nests its modules."""
    if whole := next((part for part in policy.modules() if isinstance(part, Agent)), None):
        return nn.ModuleDict(dict(whole.named_children()))
    inside = {part for cnn in policy.modules() if isinstance(cnn, Cnn) for layer in cnn for part in layer.modules()}
    layers = [part for part in policy.modules() if isinstance(part, Cnn | nn.Linear) and part not in inside]
    return nn.ModuleDict(dict(zip(("cnn", "hidden", "policy_output", "value_output"), layers, strict=False)))
