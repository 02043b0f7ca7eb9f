"""What a task is, and how batches of them are read and written."""
