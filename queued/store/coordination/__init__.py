"""Holds the state that processors share: leases, lanes, pauses, limits and schedules."""
