"""The typed schema, and the checks that a config passes before anything runs."""
