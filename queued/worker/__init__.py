"""The child process that runs services, and how its processor talks to it."""
