"""`orarl report`: one page from verl's file logs."""
