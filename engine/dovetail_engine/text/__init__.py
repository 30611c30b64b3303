"""Between text and tokens: templates, tokenising, detokenising and stop strings."""
