"""What can be asked for: settings, schedules and sweeps. No torch."""
