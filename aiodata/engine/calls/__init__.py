"""map and filter: inline, on tasks, on threads or in workers."""
