"""What a job would cost under a layout, in memory and time, without its weights."""
