"""The hosts' reward functions: calling them, and writing the oracles that each expects."""
