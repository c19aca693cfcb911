"""From an operation graph to a Plan, and the proof that the Plan has no race. Pure: no torch."""
