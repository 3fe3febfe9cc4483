"""Plans: schedules as data, and what can be derived from them without a device."""
