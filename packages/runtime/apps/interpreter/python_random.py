"""Every sandbox of a snapshot starts with the same generators. They part ways here, unless the code chose a seed."""

import functools
import random
import sys

_generators = []


class Generator:
    def __init__(self, module, restore_name):
        self._seed = module.seed
        self._is_chosen = False
        for name in ("seed", restore_name):
            setattr(module, name, self._noticing(getattr(module, name)))

    def _noticing(self, function):
        @functools.wraps(function)
        def wrapper(*args, **options):
            result = function(*args, **options)
            self._is_chosen = any(value is not None for value in (*args, *options.values()))
            return result

        return wrapper

    def reseed(self):
        if not self._is_chosen:
            self._seed()


def notice_seeding():
    _generators.append(Generator(random, "setstate"))
    if "numpy.random" in sys.modules:
        _generators.append(Generator(sys.modules["numpy.random"], "set_state"))


def reseed():
    for generator in _generators:
        generator.reseed()
