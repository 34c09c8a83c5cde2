"""Stores the processors, their leases, and what they tell each other and operators."""
