"""What `commbackend status` reads, and what it makes of it. All of it is private.

It imports none of the framework, whose import of torch would take seconds.
"""
