"""What several devices can share: the queue of operations, the clock, and the host's waits."""
