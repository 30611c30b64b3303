"""The ingress: each protocol's calls become engine requests, and read one stream of outputs."""
