"""Built-in kernels, which `g.call` finds by name."""
