"""The method, as pure functions on arrays with one entry per row. docs/method.md gives the formulas."""
