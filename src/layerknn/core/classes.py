"""The label of an input that belongs to none of the model's classes."""

# Not −1 or −100, which often mean "unlabelled".
UNKNOWN = -2
