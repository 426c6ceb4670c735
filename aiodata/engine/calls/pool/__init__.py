"""A map's calls in workers outside the loop: processes, Ray actors or a user's executor."""
