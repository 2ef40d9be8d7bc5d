"""Flags, exit statuses, signal handlers and experiment set-up that the commands share."""
