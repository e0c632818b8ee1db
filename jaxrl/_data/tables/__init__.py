"""Tables of cells: CSV, JSON Lines and Parquet, and the roles of their columns."""
