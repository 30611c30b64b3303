"""Chooses each token: rules state edits, and kernels apply them and draw."""
