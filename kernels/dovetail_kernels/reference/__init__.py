"""Each operation in plain torch: the tests' oracle, never a serving path."""
