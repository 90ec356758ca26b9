"""Rows that trainers read straight from files, on a disk, S3 or HDFS."""
