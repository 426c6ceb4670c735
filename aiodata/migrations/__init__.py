"""What earlier releases stored, in today's terms. Each migration is applied once, at reading.

These modules import nothing of the package but `urls`, so any layer may use them.
"""
