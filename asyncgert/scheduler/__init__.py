"""The topological scheduler: a run produces ready steps, and its workers consume them."""
