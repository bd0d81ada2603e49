"""The commands' work before and after a run. No training process imports this package."""
