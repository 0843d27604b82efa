import ctypes
import os
import struct
import sys

allow, fail = 0x7FFF0000, 0x50000 | int(sys.argv[1])
rules = [(0x20, 0, 0, 0), (0x15, 2, 0, 424), (0x15, 1, 0, 434), (6, 0, 0, allow), (6, 0, 0, fail)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
assert not ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)))
os.execvp(sys.argv[2], sys.argv[2:])
