"""How long does a user wait?"""
