"""The phases of a job. Each function here runs in a fresh process, and takes and returns what the parent can hold."""
