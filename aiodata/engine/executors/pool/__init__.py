"""The loop's side of calls that workers make: chunks, leases and deaths."""
