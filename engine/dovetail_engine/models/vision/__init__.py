"""For each family that reads images: how it lays them out, and its tower."""
