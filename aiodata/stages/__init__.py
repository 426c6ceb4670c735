"""One file for each transform or small family: its node, its async generator and its state."""
