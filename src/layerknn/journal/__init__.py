"""The record of judged inputs and the queue that people review. All SQL is in this package."""
