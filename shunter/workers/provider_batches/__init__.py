"""Calls through the providers' batch APIs, at half price.

`poll.py` is the entry point. `assemble.py` fills a provider batch, `stages.py` submits and polls it, and `collect.py`
stores its results.
"""
