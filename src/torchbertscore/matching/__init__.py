"""From embeddings to precision and recall."""
