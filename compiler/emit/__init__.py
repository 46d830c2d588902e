"""IR to source text."""
