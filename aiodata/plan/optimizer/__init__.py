"""Rewrites that change how a plan runs, and never what it gives."""
