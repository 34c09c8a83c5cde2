"""One turn: store every outcome and claim the next work, in one transaction."""
