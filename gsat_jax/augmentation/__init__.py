"""Generates labelled turns for any schema from a library of model-written templates. Only training uses it.

`library` reads the files in `templates/`. `slot_profiles` describes each slot from the schema and `training_samples`,
and `value_sampling` samples its values. `generator` samples a state and one of `scenarios`, which fills templates
through `turn_builder`. docs/templates.md describes the files.
"""
