"""Which tile each launch gets. A tile changes how fast a result comes, and never its bits."""
