"""Instruments: step times, operation costs, kernel timelines, NVML and numerical agreement."""
