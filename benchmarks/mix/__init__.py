"""A steady mix of every kind of work, for the scenarios `mix` and `mix-snapshot`, and the soak."""
