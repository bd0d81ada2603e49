"""Implements `orarl report`, which makes one page from a host's file logs."""
