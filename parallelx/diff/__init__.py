"""`parallelx diff`: where two things that should be equal first differ."""
