"""The daemon and the in-process Processor.

`dispatch` decides what runs and stores what happened, `pool` runs it in worker processes, and
`daemon` joins the two. `inline` uses `dispatch` alone.
"""
