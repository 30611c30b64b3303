"""The paged KV cache: what each layer keeps, who holds each page, and how many there are."""
