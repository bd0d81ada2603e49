"""Shows whether training helped: it scores a model, compares methods, and reports on runs."""
