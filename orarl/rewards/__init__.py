"""Reward functions: how they are loaded and called, and the formats and ranges of those that the hosts ship."""
