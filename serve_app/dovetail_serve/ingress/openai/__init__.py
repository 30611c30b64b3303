"""OpenAI's protocols, with vLLM's extensions."""
