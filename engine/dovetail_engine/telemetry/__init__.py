"""Prometheus metrics, and the trace of each token."""
