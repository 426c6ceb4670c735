"""Races aiodata against baselines and peers. Run `python -m benchmarks --help`."""
