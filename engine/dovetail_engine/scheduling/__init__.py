"""Which tokens are computed in each step, and which pages hold them."""
