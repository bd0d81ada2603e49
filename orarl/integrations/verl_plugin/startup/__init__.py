"""The checks and adjustments of a run that happen before any weights load."""
