"""Does it find errors, strange inputs and wrong labels, and keep its guarantees?"""
