"""From a dataset's plan to a running pipeline: options, shards, rules, epochs and resume."""
