"""Getting checkpoints from Hugging Face and ModelScope. Their own clients do the transfers."""
