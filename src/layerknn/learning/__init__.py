"""Turns reviewers' answers into rows and a new detector, and takes that back."""
