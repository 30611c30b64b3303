"""Paged attention, and the rotary embedding that fills its pages."""
