"""Drives a sandbox with E2B's Python SDK, by the client that the argument names: sync or async."""

import asyncio
import io
import os
import sys
import time

from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    FilesystemEventType,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

PATIENCE_SECONDS = 90


def check_sync():
    sandbox = Sandbox.create(envs={"WHO": "sync"}, metadata={"a b": "c&d"}, timeout=600)
    assert sandbox.is_running() and sandbox.get_info().metadata == {"a b": "c&d"}
    assert sandbox.commands.run("echo $WHO $USER").stdout == "sync user\n"
    try:
        sandbox.commands.run("echo bad >&2; exit 3")
        raise AssertionError("The command did not fail.")
    except CommandExitException as error:
        assert (error.exit_code, error.stderr) == (3, "bad\n")
    try:
        sandbox.commands.run("sleep 1000", timeout=1)
        raise AssertionError("The command did not time out.")
    except TimeoutException:
        pass

    command = sandbox.commands.run("head -n 1", background=True, stdin=True)
    assert command.pid in [process.pid for process in sandbox.commands.list()]
    sandbox.commands.send_stdin(command.pid, "é\n")
    assert command.wait().stdout == "é\n"

    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    sandbox.pty.resize(terminal.pid, PtySize(rows=43, cols=132))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    screen = bytearray()
    terminal.wait(on_pty=screen.extend)
    assert b"43 132" in screen

    assert sandbox.files.make_dir("data") and not sandbox.files.make_dir("data")
    watcher = sandbox.files.watch_dir("data")
    content = os.urandom(1_500_000)
    sandbox.files.write("data/é.bin", io.BytesIO(content))
    assert sandbox.files.read("data/é.bin", format="bytes") == content
    events, deadline = [], time.time() + PATIENCE_SECONDS
    while len(events) < 3 and time.time() < deadline:
        events += [(event.type, event.name) for event in watcher.get_new_events()]
    kinds = [FilesystemEventType.CREATE, FilesystemEventType.CHMOD, FilesystemEventType.WRITE]
    assert events == [(kind, "é.bin") for kind in kinds], events
    watcher.stop()

    sandbox.pause()
    assert not sandbox.is_running()
    sandbox = Sandbox.connect(sandbox.sandbox_id)
    [entry] = sandbox.files.list("data")
    assert (entry.name, entry.size, entry.owner) == ("é.bin", len(content), "user")
    assert sandbox.kill() and not sandbox.is_running()


async def check_control_plane(api, done):
    """Both clients have the same calls, and `done` gives the result of one."""

    async def fails(kind, call):
        try:
            await done(call())
        except kind:
            return True

    labels = {"suite": "a&b=c d"}
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sandbox = await done(api.create(timeout=600, metadata=labels, lifecycle=lifecycle))
    before = await done(sandbox.get_info())
    assert (before.state, before.metadata) == (SandboxState.RUNNING, labels)
    assert before.lifecycle == {**lifecycle, "paused_retention": None}
    await done(sandbox.set_timeout(1200))
    await done(sandbox.update_network({"deny_out": ["192.0.2.0/24"]}))
    after = await done(sandbox.get_info())
    assert (after.end_at - before.end_at).total_seconds() >= 600 and after.network["deny_out"] == ["192.0.2.0/24"]
    metrics = (await done(sandbox.get_metrics()))[-1]
    assert 0 < metrics.mem_used < metrics.mem_total and metrics.cpu_count == after.cpu_count

    await done(sandbox.files.write("mark", "parent"))
    [child] = await done(sandbox.fork(timeout=600))
    snapshot = await done(child.create_snapshot())
    listed = await done(child.list_snapshots().next_items())
    assert [item.snapshot_id for item in listed] == [snapshot.snapshot_id]
    copy = await done(api.create(snapshot.snapshot_id, timeout=600))
    assert await done(copy.files.read("mark")) == "parent" and await done(copy.kill())
    assert await done(api.delete_snapshot(snapshot.snapshot_id))
    assert not await done(api.delete_snapshot(snapshot.snapshot_id))

    await done(sandbox.pause())
    pages, found = api.list(SandboxQuery(metadata=labels), limit=1), []
    while pages.has_next:
        found += [(item.sandbox_id, item.state) for item in await done(pages.next_items())]
    assert found == [(child.sandbox_id, SandboxState.RUNNING), (sandbox.sandbox_id, SandboxState.PAUSED)], found
    assert await done(sandbox.files.read("mark")) == "parent"

    assert await done(child.kill()) and await done(sandbox.kill()) and not await done(sandbox.kill())
    assert await fails(NotFoundException, lambda: api.connect(sandbox.sandbox_id))
    assert await fails(AuthenticationException, lambda: api.create(api_key="e2b_" + "0" * 40))


async def check_async():
    sandbox = await AsyncSandbox.create(timeout=600)
    results = await asyncio.gather(*(sandbox.commands.run(f"echo {number}") for number in range(4)))
    assert [result.stdout for result in results] == ["0\n", "1\n", "2\n", "3\n"]

    events = asyncio.Queue()
    watcher = await sandbox.files.watch_dir("/tmp", events.put_nowait)
    await sandbox.files.write_files([{"path": "/tmp/a", "data": "1"}, {"path": "/tmp/b/c", "data": b"2"}])
    assert (await asyncio.wait_for(events.get(), PATIENCE_SECONDS)).name in ("a", "b")
    await watcher.stop()
    await sandbox.files.rename("/tmp/b/c", "/tmp/d")
    assert await sandbox.files.read("/tmp/d") == "2" and not await sandbox.files.exists("/tmp/b/c")

    command = await sandbox.commands.run("sleep 1000", background=True)
    await command.disconnect()
    again = await sandbox.commands.connect(command.pid)
    assert await again.kill()
    try:
        await again.wait()
        raise AssertionError("The killed command did not fail.")
    except CommandExitException as error:
        assert error.error == "signal: killed"
    assert await sandbox.kill()


async def as_it_is(result):
    return result


if sys.argv[1] == "sync":
    check_sync()
    asyncio.run(check_control_plane(Sandbox, as_it_is))
else:
    asyncio.run(check_async())
    asyncio.run(check_control_plane(AsyncSandbox, lambda pending: pending))
print("passed")
