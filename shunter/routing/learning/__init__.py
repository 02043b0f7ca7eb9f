"""What the router learns from finished tasks: the risk model and the student. See docs/explanation/routing.md."""
