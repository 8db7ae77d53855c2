"""PPO on one task, evaluation, a run's state, and the loop over tasks."""
