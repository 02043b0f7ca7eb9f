"""The operations that the command line, the HTTP server and the Python client share. None of this is public."""

from shunter.services.deployment import Deployment

__all__ = ["Deployment"]
