"""Cheaper passes through a transformers model, with the same gradient. Nothing here knows a trainer."""
