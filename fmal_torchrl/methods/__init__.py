"""Each method is a choice of what to add to PPO's loss, what to keep of a task, and what to deliver."""

from fmal_torchrl.methods.finetune import Finetune
from fmal_torchrl.methods.fmal import FMAL

METHODS: dict[str, type[Finetune]] = {"fmal": FMAL, "finetune": Finetune}
