"""The step loop, the scheduler, and each request's state."""
