"""Usage by key, model and day: each gateway's journal, and the supervisor's sums."""
