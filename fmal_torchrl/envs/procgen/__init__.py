"""All that knows Procgen: its games and levels, its two engines, and its scale of scores."""
