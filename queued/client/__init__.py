"""`Queue` and `AsyncQueue`: adding tasks, looking at them and steering them."""
