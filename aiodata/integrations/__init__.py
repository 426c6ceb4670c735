"""Adapters for other libraries. Each module is imported only on use, and needs its library."""
