"""The OpenAPI description. Request bodies come from the shapes that validate them."""
