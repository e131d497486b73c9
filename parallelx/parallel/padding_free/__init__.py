"""Runs a padded batch without its padding: the rows are joined into one, and attention keeps them apart."""
