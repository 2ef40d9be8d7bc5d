"""One reader module for each public corpus. Corpus-specific logic stays in its reader."""
