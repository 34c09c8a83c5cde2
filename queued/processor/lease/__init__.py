"""Keeps the lease that lets a processor hold lanes, and takes over from those who lose theirs."""
