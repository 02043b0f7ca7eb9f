"""A batch's results as lines and as a table, and the same read back as the input of another batch."""
