"""The method, as pure functions on arrays with one entry per row."""
