"""Images on their way to a model: their files, their limits, their tokens and their pixels."""
