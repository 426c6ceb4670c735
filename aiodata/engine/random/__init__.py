"""Random numbers and permutations that are the same in every release."""
