"""The options of a run: their types and defaults, the presets, and reading them as people type them."""
