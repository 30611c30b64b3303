"""The ways in which models write thoughts and tool calls, with one file for each format.

To add a format, subclass `ToolFormat` or `ThinkingFormat` in a new file and list it in
`registry.py`. Everything else finds the format by the name that a request's `Turn` carries.
"""
