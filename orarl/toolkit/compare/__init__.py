"""Implements `orarl compare`, which trains several methods with verl's own command, on equal prompts and steps."""
