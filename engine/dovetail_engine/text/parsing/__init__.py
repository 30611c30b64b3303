"""Reads calls and thoughts as models really write them, slips included, while they stream.

Most readers are generators over a `Cursor`. Each is written as if it had the whole text, and waits
wherever it needs more, so its result cannot depend on how tokens split the text.
"""
