"""File access, JSON records and compressed sequences."""
