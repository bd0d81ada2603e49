"""What a run reads: a sample, its media and clips, and a file of records."""
