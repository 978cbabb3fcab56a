"""Other projects' checkpoint formats, and conversion between them. docs/formats.md is the manual.

Listing and reading tensors needs no torch. Nothing here runs code from a file.
"""
