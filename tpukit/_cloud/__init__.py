"""Calls to Google. The only package that imports ``google.*``."""
