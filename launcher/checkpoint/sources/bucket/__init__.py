"""Models in S3, GCS and Azure, read through obstore."""
