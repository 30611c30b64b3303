"""HTTP: each wire protocol becomes the engine's requests, and reads one stream of outputs."""
