"""The fork server on one machine, and its workers."""
