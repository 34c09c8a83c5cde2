"""Runs tasks: as the daemon behind `queue processor`, or as the in-process Processor.

`dispatch` decides what runs and stores what happened, `pool` runs it in worker processes, `lease`
keeps other processors from doing the same, and `daemon` joins them. `inline` needs no pool.
"""
