"""Fetching and decoding images, documents and videos, and the image budget."""
