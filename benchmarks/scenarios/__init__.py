"""Every module here is searched for functions marked `@scenario`: to add one, add a file."""
