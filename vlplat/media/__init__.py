"""Fetching and decoding images, and the image budget."""
