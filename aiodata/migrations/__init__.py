"""What earlier releases stored, in today's terms. Each migration is applied once, at reading.

These modules import nothing else of the package, so any layer may use them.
"""
