"""Services: declaring them, finding them, and running one step of a task."""
