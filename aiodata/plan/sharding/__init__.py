"""Spreading a pipeline over workers."""
