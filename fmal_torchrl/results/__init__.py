"""What a run measured, and the metrics as pure functions."""
