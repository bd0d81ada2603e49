"""Implements `orarl data check`, which finds the faults of a data set and of its oracles."""
