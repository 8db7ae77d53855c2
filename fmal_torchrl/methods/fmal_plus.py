"""``fmal_plus``, which can follow any method's training."""

from contextlib import closing

from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from fmal_torchrl.core.modules import bytes_of, copy_of
from fmal_torchrl.core.options import LARGEST_BATCH, defaults_of, option
from fmal_torchrl.fitting.collages import OldStates
from fmal_torchrl.fitting.consolidation import consolidate_policy
from fmal_torchrl.memory.packing import FITTED_STATES, pack_network, unpack_network
from fmal_torchrl.methods.base import MakeEnv, Method, Run

_DEFAULTS = defaults_of(consolidate_policy)
_ALIKE = 32  # Collages with their patch in the same place.


class Consolidation(Method):
    """After each task, merges the learner into the policy of the tasks before. It holds that policy for the next."""

    options = {
        "consolidate.held_share": option(0.25, "Share of the budget above which the held policy is packed.", high=0.9),
        "consolidate.states": option(
            _DEFAULTS["states"], "States of the newest task, played and not kept.", low=1, high=LARGEST_BATCH
        ),
        "consolidate.steps": option(_DEFAULTS["steps"], "Optimiser steps of each merge.", low=1),
        "consolidate.batch_size": option(
            _DEFAULTS["batch_size"],
            "States per step. Tasks share them equally, but the newest gets at least a third.",
            low=2,
            high=LARGEST_BATCH,
        ),
        "consolidate.lr": option(_DEFAULTS["lr"], "Muon's first rate, which falls to zero along a cosine.", high=1),
        "consolidate.weight_decay": option(_DEFAULTS["weight_decay"], "Decay of the weights that Muon steps."),
        "consolidate.hidden_weight": option(
            _DEFAULTS["hidden_weight"], "Weight of the error to each teacher's last hidden layer, beside the KL."
        ),
    }
    stores_states = holds_policy = plain_first_task = True
    stores_maps = False

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.held: TensorDictModuleBase | Tensor | None = None  # A tensor is a packed network.

    def conclude(self, actor: TensorDictModuleBase, task: str, make_env: MakeEnv) -> TensorDictModuleBase:
        run, episodes = self.run, self.run.config.memory.episodes
        previous = unpack_network(self.held.cpu(), run.actor) if isinstance(self.held, Tensor) else self.held
        options = {key: value for key, value in run.options.items() if key != "held_share"}
        with closing(make_env(episodes)) as env:
            merged = consolidate_policy(actor, run.memory, env, task, previous=previous, episodes=episodes, **options)
        self.held = copy_of(merged)
        return merged

    def remember(self, task: str, make_env: MakeEnv) -> None:
        """Packing waits until now, when the memory has states of every task that the policy plays."""
        memory, room = self.run.memory, self.run.budget
        memory.packed_networks.clear()  # In a run from release 0.7 or earlier, the held policy takes their room.
        assert isinstance(self.held, TensorDictModuleBase)
        if bytes_of(self.held) > room:
            stored = OldStates(memory)  # On a few plain frames, the components would fit only those.
            states = TensorDict.cat([stored.collages(_ALIKE) for _ in range(FITTED_STATES // _ALIKE)])
            self.held = pack_network(self.held, states, room)
