"""The encoder protocol, its implementations, and layers that the trackers share."""
