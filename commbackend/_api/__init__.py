"""The module functions of `commbackend`."""

from .._group.backend import factory
from .._setup.subgroups import new_group, new_inner
from .recovery import shrink

factory.new_group, factory.new_inner, factory.shrink = new_group, new_inner, shrink
