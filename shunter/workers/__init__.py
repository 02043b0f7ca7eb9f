"""The Celery workers, the dispatcher that feeds them, and the means to run them."""
