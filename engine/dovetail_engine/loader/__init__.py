"""Finds a checkpoint's files, and reads its config, tokenizer and weights."""
