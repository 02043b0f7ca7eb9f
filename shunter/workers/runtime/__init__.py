"""Running the roles, as threads of one process or as processes."""
