"""Where a map's calls run: inline, on tasks, on threads, or in other processes."""
