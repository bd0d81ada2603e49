"""An oracle's text, its tokens, and the verdict on whether it can train."""
