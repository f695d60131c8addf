"""IPython, with its results and errors turned into the SDKs' events."""

import json
import subprocess
import sys
import traceback

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from python_results import add_formatters, result_event
from traitlets.config import Config

EVENT_BYTES_MAX = 48 << 20
ERROR_CHARACTERS_MAX = 1 << 20

# Run before the snapshot, so that what these import and cache on first use is already in memory.
REHEARSAL = (
    "import numpy as np, pandas as pd, matplotlib.pyplot as plt, io",
    "%matplotlib inline",
    "frame = pd.read_csv(io.StringIO('k,v\\na,1\\nb,2.5')); frame.groupby('k').sum().describe()",
    "frame.plot(title='rehearsal'); plt.show()",
    "raise ValueError",
)


class ResultHook(DisplayHook):
    def write_output_prompt(self):
        pass

    def write_format_data(self, format_dict, md_dict=None):
        self.shell.emit(result_event(format_dict, is_main=True))

    def finish_displayhook(self):
        self._is_active = False


class ResultPublisher(DisplayPublisher):
    def publish(self, data, metadata=None, source=None, **options):
        self.shell.emit(result_event(data, is_main=False))

    def clear_output(self, wait=False):
        pass


def safe_text(value):
    try:
        return str(value)[:ERROR_CHARACTERS_MAX]
    except Exception:
        return f"<unprintable {type(value).__name__}>"


class Shell(InteractiveShell):
    def send_event(self, line):
        """A kernel replaces this. The zygote's rehearsal has no audience."""

    def emit(self, event):
        line = json.dumps(event, default=str)
        if len(line) > EVENT_BYTES_MAX:
            raise ValueError(f"A result may have {EVENT_BYTES_MAX >> 20} MiB. Write it to a file, and read that.")
        self.send_event(line)

    def _showtraceback(self, etype, evalue, stb):
        text = "\n".join(line.rstrip("\n") for line in stb)[-ERROR_CHARACTERS_MAX:]
        self.emit({"type": "error", "name": etype.__name__, "value": safe_text(evalue), "traceback": text})

    def show_usage_error(self, exc):
        self._showtraceback(type(exc), exc, traceback.format_exception_only(exc))

    def system(self, command):
        """`!command` inherits the kernel's pipes. IPython would give it a terminal, and end its lines with CR LF."""
        sys.stdout.flush()
        self.user_ns["_exit_code"] = subprocess.call(["/bin/bash", "-c", self.var_expand(command, depth=1)])

    def enable_gui(self, gui=None):
        pass

    def ask_exit(self):
        raise SystemExit


def make_shell():
    config = Config()
    # Its thread and its database would not survive a fork.
    config.HistoryManager.enabled = False
    config.PlainTextFormatter.max_seq_length = 0
    shell = Shell.instance(config=config, colors="NoColor", displayhook_class=ResultHook, display_pub_class=ResultPublisher)
    add_formatters(shell)
    for code in REHEARSAL:
        shell.run_cell(code, store_history=True)
    shell.reset()
    return shell
