"""The `orarl` command."""
