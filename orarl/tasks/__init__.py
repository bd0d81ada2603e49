"""Task families. Each keeps its instruction, annotation parser, scorer and oracle writer in one file."""
