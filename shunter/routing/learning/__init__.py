"""What the router learns from finished tasks, and how it makes plans from that. See docs/explanation/routing.md.

An arm is the cheap part of a plan: its stages and its gate. A head is one exit of one arm, and has its own regressions.
A shadow is a model that is asked only to measure it.
"""
