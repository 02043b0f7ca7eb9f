"""What the front doors do with one installation. `Client` is the part of this that is promised to stay."""

from shunter.services.deployment import Deployment

__all__ = ["Deployment"]
