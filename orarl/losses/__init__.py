"""Losses, log-probabilities and reductions, in plain torch."""
