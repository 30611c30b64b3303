"""Runs the scheduler's steps, in this process or on pipeline stages."""
