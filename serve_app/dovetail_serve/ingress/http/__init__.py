"""What every protocol needs from HTTP: routing, bodies, streams, the API key and OpenAPI."""
