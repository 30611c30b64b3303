"""Structured output on llguidance, which is imported only where it is used."""
