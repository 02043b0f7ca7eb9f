"""Reaching the broker: Celery's settings, the transports, and the sending of messages."""
