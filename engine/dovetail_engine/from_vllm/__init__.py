"""vLLM's settings, read as Dovetail's: on a command line, in a file, or as keywords."""
