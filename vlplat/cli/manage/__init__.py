"""The commands that show and change what a server runs."""
