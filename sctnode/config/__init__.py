"""Validated settings and the errors that users see."""
