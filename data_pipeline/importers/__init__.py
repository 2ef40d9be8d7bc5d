"""Converts chat logs, spreadsheets and Rasa projects to a data directory. docs/import.md describes the formats."""
