"""A transformers model, run on a tree of tokens and read through a chunked head."""
