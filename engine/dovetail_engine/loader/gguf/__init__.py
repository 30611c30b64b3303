"""Reading llama.cpp's GGUF files: a model's config, tokenizer and weights in one."""
