"""The agent loop that replays each oracle beside its group's rollouts."""
