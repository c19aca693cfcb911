"""From a Program and a schedule to something that runs, and the cache that chooses a replay for each call."""
