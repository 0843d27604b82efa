__version__ = "2.0+cpu"


class cuda:
    is_available = staticmethod(lambda: False)
