"""Composes verl's command, and runs it on a local Ray or as a job on a cluster."""
