"""Routing, and products by the matrices of experts."""
