"""`orarl data prepare`: from annotations to the Parquet that verl reads."""
