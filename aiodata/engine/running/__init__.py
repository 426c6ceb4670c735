"""An open pipeline: the task that hosts it, and the iterators that read it."""
