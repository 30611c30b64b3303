"""The parts of `PooledText`: reading long texts, and giving them the form that a model takes."""
