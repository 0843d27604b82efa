import ctypes
import os
import struct

from helpers import await_file, note, ready

INIT, GETATTR, OPEN, FLUSH, INTERRUPT = 26, 3, 14, 25, 36
fuse = os.open("/dev/fuse", os.O_RDWR)
open("/tmp/stuck", "w").close()
options = f"fd={fuse},rootmode=100666,user_id=0,group_id=0,allow_other".encode()
assert ctypes.CDLL(None).mount(b"stuck", b"/tmp/stuck", b"fuse", 0, options) == 0
ready("fuse")
while True:
    _, code, unique = struct.unpack_from("<IIQ", os.read(fuse, 1 << 20))
    body = {
        INIT: struct.pack("<IIIIHHI", 7, 22, 0, 0, 1, 1, 4096),
        GETATTR: struct.pack("<QII6Q10I", 0, 0, 0, 1, *[0] * 8, 0o100666, 1, *[0] * 5),
        OPEN: bytes(16),
    }.get(code, b"")
    if code == FLUSH:
        note("closing")
        await_file("unstick")
    if code != INTERRUPT:
        os.write(fuse, struct.pack("<IiQ", 16 + len(body), 0, unique) + body)
