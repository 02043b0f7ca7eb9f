"""What the router learns from finished tasks, and how it draws plans from that. See docs/explanation/routing.md."""
