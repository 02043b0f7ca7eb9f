"""Calls through the providers' batch APIs, at half price."""
