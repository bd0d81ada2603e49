"""Finds the final answer of a maths text, and decides whether two answers are equal."""
