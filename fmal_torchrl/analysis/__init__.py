"""Metrics as pure functions, and the figures of one run."""
