"""Chat templates, tokenising, detokenising, and the parsing of stops, thoughts and tool calls."""
