"""Adapters for other libraries. Each is imported only on use."""
