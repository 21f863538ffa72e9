"""Sessions and executors: the lifecycle around the scheduler."""
