"""distribute: copies of a whole pipeline, in processes or on Ray, as one source."""
