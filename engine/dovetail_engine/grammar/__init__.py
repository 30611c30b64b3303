"""Structured output. It is built on llguidance, which is imported only when it is first used."""
