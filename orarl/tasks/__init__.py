"""Defines the task families. Each has its instruction, parser, reward function and oracle writer in one file."""
