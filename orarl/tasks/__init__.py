"""Task families. Each keeps its instruction, annotation parser, reward function and oracle writer in one file."""
