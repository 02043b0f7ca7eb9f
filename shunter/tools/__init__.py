"""What runs in a worker when a model calls a tool: the operator's functions, and reading files."""
