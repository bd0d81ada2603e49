"""`orarl eval`: a model's answers, and each field's own metrics of them."""
