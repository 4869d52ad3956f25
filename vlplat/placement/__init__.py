"""Arithmetic on sizes and memory. Nothing here touches a device."""
