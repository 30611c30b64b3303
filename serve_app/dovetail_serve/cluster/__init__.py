"""What runs on the Ray cluster behind the ingress, and how that cluster is reached."""
