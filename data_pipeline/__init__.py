"""Reads `Dialogue`s from data directories, the public corpora and the quick-start corpus."""
