"""Our own engine: continuous batching over a paged KV cache."""
