"""The gated delta net, and the history of rows."""
