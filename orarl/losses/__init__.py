"""Losses and log-probabilities, in plain torch."""
