"""From a config to a run's first step."""
