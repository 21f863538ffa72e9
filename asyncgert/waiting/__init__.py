"""Who waits for whom: the wait-for graph, what running code holds, and the one counted lock."""
