"""Speed and accuracy benchmarks. They are run manually on an idle machine, never as tests."""
