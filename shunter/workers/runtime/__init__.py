"""What runs around the Celery tasks: the workers themselves, their leases and their shared transactions."""
