"""One training step, written once for every host. docs/architecture.md follows a batch through it."""
