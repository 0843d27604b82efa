import os
import struct
import sys

entries = [(1, 6, -1), (2, int(sys.argv[1]), 6001), (4, 6, -1), (16, 6, -1), (32, 4, -1)]
acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
os.setxattr("gpuleash.conf", "system.posix_acl_access", acl)
