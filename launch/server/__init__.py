"""The HTTP service behind `launch.serve`. It needs the "serve" extra."""
