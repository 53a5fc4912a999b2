"""Do we get the results of the paper?"""
