"""Makes each of the Python SDK's calls on a volume, and prints "passed"."""

import io

from e2b import NotFoundException, Volume

made = Volume.create("python")
volume = Volume.connect(made.volume_id)
assert made.volume_id in [one.volume_id for one in Volume.list()]
assert volume.make_dir("/a/b", force=True, mode=0o750).mode == 0o750
assert volume.write_file("/a/ü +.txt", "one", uid=7).uid == 7
assert volume.write_file("/a/ü +.txt", io.BytesIO(b"second"), force=True).size == 6
assert volume.read_file("/a/ü +.txt") == "second"
assert b"".join(volume.read_file("/a/ü +.txt", format="stream")) == b"second"
assert volume.update_metadata("/a", gid=5).gid == 5
assert [entry.path for entry in volume.list("/", depth=2)] == ["/a", "/a/b", "/a/ü +.txt"]
volume.remove("/a")
assert not volume.exists("/a")
try:
    volume.read_file("/a")
    raise AssertionError("A removed file was read.")
except NotFoundException:
    pass
assert [Volume.destroy(made.volume_id), Volume.destroy(made.volume_id)] == [True, False]
print("passed")
