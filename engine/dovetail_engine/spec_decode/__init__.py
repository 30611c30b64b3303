"""Speculative decoding: drafters, and the choice of how far to draft."""
