"""Choosing a task's models, as pure functions of its request, what has been learned, and a random generator."""
