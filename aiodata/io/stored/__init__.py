"""Disk caches, snapshots and saved datasets."""
