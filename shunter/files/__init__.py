"""Reading a batch's input file (CSV, JSON or Parquet) and writing its results."""
