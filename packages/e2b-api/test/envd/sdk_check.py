"""Drives a sandbox with E2B's Python SDK, first synchronously and then with asyncio."""

import asyncio
import io
import os
import time

from e2b import AsyncSandbox, CommandExitException, FilesystemEventType, PtySize, Sandbox, TimeoutException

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


check_sync()
asyncio.run(check_async())
print("both passed")
