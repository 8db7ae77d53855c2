"""Runs as folders: starting, resuming and extending one, and sweeps of many."""
