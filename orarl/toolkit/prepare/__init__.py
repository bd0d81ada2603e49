"""Implements `orarl data prepare`. `run` holds its stages, in order."""
