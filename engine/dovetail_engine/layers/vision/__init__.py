"""Vision towers: the layers that turn the pixels of a tile into rows for a text model."""
