"""Finds LoRA adapters by name, and reads them from PEFT's format."""
