"""The errors, warnings and statistics that `launch.check` reports for a data directory."""
