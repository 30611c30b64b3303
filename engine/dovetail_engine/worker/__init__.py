"""Everything on one device: request slots, the model runner and the sampler."""
