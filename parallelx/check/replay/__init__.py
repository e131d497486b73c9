"""Replays the recorded steps on one plain model, and says what is wrong in the terms of the script."""
