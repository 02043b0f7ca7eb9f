"""Routing a batch as a whole: answer cheaply, rank by risk, repair, and certify. See docs/explanation/routing.md."""
