"""Fetch and load models and tokenizers."""
