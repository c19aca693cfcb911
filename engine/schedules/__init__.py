"""One module per schedule, each with an `extend` function that adds it to a recipe. spec/schedules.py lists them."""
