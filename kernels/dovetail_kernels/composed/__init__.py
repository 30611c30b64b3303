"""Defaults that are made of the simple operations. A back end overrides what it fuses."""
