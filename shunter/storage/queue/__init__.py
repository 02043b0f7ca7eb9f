"""Statements that move tasks between states, and the state that a model's workers share."""
