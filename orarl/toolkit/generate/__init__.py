"""Gets answers from a local model or from a server, outside any trainer."""
