"""The choice of a model, as pure functions of a request, a snapshot and a random generator."""
