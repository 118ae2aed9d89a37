"""Search for learning rates and settings: `lr=auto` and `search=race`."""
