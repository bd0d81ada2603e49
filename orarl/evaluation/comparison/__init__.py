"""`orarl compare`: several methods through verl's own command, on equal prompts and steps."""
