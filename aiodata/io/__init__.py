"""Readers, writers and caches, built from the formats and storage."""
