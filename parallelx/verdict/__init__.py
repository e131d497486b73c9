"""The verdict: what the ranks did, the plain model, and the judge that compares the two."""
