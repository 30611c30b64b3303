"""Structured output. It is built on llguidance, which is imported only when it is first used.

`compiler` and `process` run in the engine. All that reads a caller's grammar (`lark`, and the
schema modules below it) runs in a process of `sandbox`, which can crash or be killed.
"""
