"""Plugin contracts, the registry, batches, scores and the shared score terms."""
