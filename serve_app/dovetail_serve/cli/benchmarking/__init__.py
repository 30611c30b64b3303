"""`dovetail bench`: load against OpenAI-compatible servers."""
