"""Runs dispatch cycles. Each is one transaction that stores outcomes and claims the next tasks."""
