"""Matrix multiplication and embedding look-ups, for float and quantised weights."""
