"""pack: sequences of any length, into rows of one length."""
