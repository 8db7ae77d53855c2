"""PPO on one task, evaluation, adaptation, and the loop over a sequence."""
