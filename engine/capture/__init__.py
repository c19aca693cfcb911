"""From a step function to a Program: tapes that are safe to replay, with their guards and side effects."""
