"""A module for each schedule, which extends a recipe. spec/schedules.py registers them."""
