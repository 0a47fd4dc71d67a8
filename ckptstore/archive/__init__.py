"""Bytes on disk or in a bucket: packs, commit records, the index, and their upkeep."""
