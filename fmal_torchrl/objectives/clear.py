"""CLEAR's loss on replayed unrolls (Rolnick et al., 2019)."""

from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.objectives import LossModule
from torchrl.objectives.value.functional import vtrace_advantage_estimate

from fmal_torchrl.core.checks import real_number
from fmal_torchrl.core.frames import to_device
from fmal_torchrl.core.modules import device_of, evaluating, require_keys
from fmal_torchrl.objectives.actor import actor_outputs, find_logits_key
from fmal_torchrl.objectives.attention import action_indices, at_least_float32
from fmal_torchrl.objectives.distillation import policy_divergence
from fmal_torchrl.objectives.masks import masked_like


class CLEARLoss(LossModule):
    """V-trace actor-critic learning on unrolls ``[B, T + 1]``, plus cloning of their stored logits and values.

    An unroll's last step only supplies the value to bootstrap from, and an episode's end is terminal. Returns
    ``loss_vtrace``, ``loss_policy_cloning`` and ``loss_value_cloning``: weighted means over the other steps.

    Args:
        actor_network: an actor with discrete actions.
        critic_network: run after the actor, so it may read what the actor wrote.
        gamma: the discount.
        value_coeff: the weight of half the squared error to the V-trace target.
        entropy_coeff: the weight of the entropy bonus.
        policy_cloning: the weight of ``KL(stored || current)``.
        value_cloning: the weight of the squared difference to the stored value.
    """

    @dataclass
    class _AcceptedKeys:
        """``logits`` and ``value`` name both the networks' outputs and their stored counterparts."""

        action: NestedKey = "action"
        logits: NestedKey = "logits"
        value: NestedKey = "state_value"
        reward: NestedKey = "reward"
        done: NestedKey = "done"

    default_keys = _AcceptedKeys
    tensor_keys: _AcceptedKeys
    out_keys = ["loss_vtrace", "loss_policy_cloning", "loss_value_cloning"]  # noqa: RUF012
    functional = False

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: TensorDictModuleBase,
        *,
        gamma: float = 0.99,
        value_coeff: float = 0.5,
        entropy_coeff: float = 0.01,
        policy_cloning: float = 0.1,
        value_cloning: float = 0.005,
    ) -> None:
        super().__init__()
        self.set_keys(logits=find_logits_key(actor_network))
        self.actor_network, self.critic_network = actor_network, critic_network
        self.gamma = real_number("gamma", gamma, 0, 1)
        self.value_coeff = real_number("value_coeff", value_coeff)
        self.entropy_coeff = real_number("entropy_coeff", entropy_coeff)
        self.policy_cloning = real_number("policy_cloning", policy_cloning)
        self.value_cloning = real_number("value_cloning", value_cloning)

    @property
    def in_keys(self) -> list[NestedKey]:
        keys = self.tensor_keys
        return [*self.actor_network.in_keys, keys.action, keys.logits, keys.value, ("next", keys.reward), self._done]

    @property
    def _done(self) -> NestedKey:
        return ("next", self.tensor_keys.done)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys = self.tensor_keys
        require_keys(tensordict, self.in_keys, "Pass a sample of an UnrollReservoir")
        if tensordict.ndim != 2 or tensordict.shape[1] < 2:
            raise ValueError(f"Expected unrolls [B, T + 1] of at least two steps, not {list(tensordict.shape)}.")
        unrolls = to_device(tensordict, device_of(self.actor_network))
        flat = unrolls.reshape(-1)
        with evaluating(self.critic_network), torch.autocast(device_of(self.actor_network).type, enabled=False):
            outputs = self.critic_network(actor_outputs(self.actor_network, flat))
        actions = action_indices(flat[keys.action], outputs[keys.logits]).reshape(*unrolls.shape, 1)[:, :-1]
        outputs = outputs.select(keys.logits, keys.value).apply(at_least_float32).reshape(unrolls.shape)
        logits, value, stored = outputs[keys.logits][:, :-1], outputs[keys.value][:, :-1], unrolls[:, :-1]
        stored_logits = masked_like(stored[keys.logits], logits)
        policy = torch.distributions.Categorical(logits=logits, validate_args=False)
        log_prob = policy.logits.gather(2, actions)
        with torch.no_grad():
            advantage, target = vtrace_advantage_estimate(
                self.gamma,
                log_pi=log_prob,
                log_mu=stored_logits.log_softmax(2).gather(2, actions),
                state_value=value,
                next_state_value=outputs[keys.value][:, 1:],
                reward=stored["next", keys.reward],
                done=stored[self._done],
                rho_thresh=value.new_ones(()),  # Numbers would be copied to a GPU, which waits for it.
                c_thresh=value.new_ones(()),
            )
        vtrace = (
            -(advantage * log_prob).mean()
            + self.value_coeff * _squared_error(value, target) / 2
            - self.entropy_coeff * policy.entropy().mean()
        )
        return TensorDict(
            loss_vtrace=vtrace,
            loss_policy_cloning=self.policy_cloning * policy_divergence(logits, stored_logits).mean(),
            loss_value_cloning=self.value_cloning * _squared_error(value, stored[keys.value].detach()),
        )


def _squared_error(value: Tensor, target: Tensor) -> Tensor:
    return (value - target).square().mean()
