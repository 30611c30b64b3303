"""The model: its files, its shape, its layers and their execution."""
