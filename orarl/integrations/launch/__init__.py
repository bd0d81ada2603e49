"""Composing verl's command, and running it on a local Ray or as a job on a cluster."""
