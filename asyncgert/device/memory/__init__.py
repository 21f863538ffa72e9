"""Device memory: the allocator, and the buffers that name its bytes."""
