"""One optimizer step under DeepSpeed, run eagerly or replayed as a CUDA graph."""
