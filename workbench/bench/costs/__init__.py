"""The suites that fit the cost model to a GPU, and that test its predictions on other networks."""
