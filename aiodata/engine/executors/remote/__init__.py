"""A worker's side of a map's calls, and the values that cross to it."""
