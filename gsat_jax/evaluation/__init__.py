"""Metrics, error analysis and the HTML report for a tracker on labelled dialogues."""
