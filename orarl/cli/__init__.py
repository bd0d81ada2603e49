"""Implements the `orarl` command."""
