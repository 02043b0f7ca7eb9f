"""What runs around the Celery tasks: the worker itself, its leases, its background threads and group commits."""
