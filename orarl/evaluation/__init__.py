"""Whether training helped: scoring a model, comparing methods, and reporting on runs."""
