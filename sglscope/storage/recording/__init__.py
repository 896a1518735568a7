"""A recording is a folder of Parquet files that grows while sglscope runs."""
