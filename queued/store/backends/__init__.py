"""Holds all that differs between databases. `base.Backend` lists what each one provides."""
