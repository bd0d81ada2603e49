"""What orarl knows of a Hugging Face model: its chat turns, its media, and how to run its passes faster."""
