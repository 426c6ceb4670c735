"""Rows that are kept as columns until a stage needs them one by one."""
