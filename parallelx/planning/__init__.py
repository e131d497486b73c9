"""What a model is made of and how it splits. Plain data comes out; no process group is needed."""
