"""What happens at a million rows?"""
