"""What the front doors do with one installation. `Client` is the part of this that is promised to stay."""

from shunter.deployment.core import Deployment

__all__ = ["Deployment"]
