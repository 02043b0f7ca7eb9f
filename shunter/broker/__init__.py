"""The connection to the broker: Celery's settings, our kombu transports, and the sending of messages."""
