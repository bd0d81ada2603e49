"""Implements `orarl eval`, which measures a model's answers with each field's own metrics."""
