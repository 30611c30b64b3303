"""The decode tail: the fused head, edits to logits, top-k and sampling."""
