"""What `commbackend status` reads, and what it makes of it. All of it is private.

It stands outside `commbackend`, whose import of torch would take seconds.
"""
