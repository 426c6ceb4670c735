"""Arrow IPC files (Feather) and streams, through pyarrow."""
