"""Ordinary training scripts, one of each common kind, on random data. `lanework bench --suite scripts` times them.

None of them knows of Lanework. Each takes `--steps N`, and `--big` for a size that suits a GPU.
"""
