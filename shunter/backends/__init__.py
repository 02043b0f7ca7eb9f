"""The two ways in which the Python client reaches an installation: through its database, or through its server."""
