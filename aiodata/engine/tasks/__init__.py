"""Waiting, queues, task groups and threads, on asyncio and trio."""
