"""Contexts: each is a language, a directory and the kernel that holds its variables."""

import os
import threading
import uuid

from cells import Refusal
from environment import SandboxEnvironment
from kernels import Kernel
from languages import Bash, Python

CONTEXTS_MAX = 128
DEFAULT_DIRECTORY = "/home/user"
ALIASES = {"python3": "python", "py": "python", "sh": "bash", "shell": "bash"}


class Context:
    def __init__(self, language, cwd, environment):
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        self._environment = environment
        self._lock = threading.Lock()
        self._is_removed = False
        self._kernel = self._start()

    def describe(self):
        return {"id": self.id, "language": self.language.name, "cwd": self.cwd}

    def submit(self, cell):
        self.language.check(cell)
        with self._lock:
            self._check_present()
            while not self._kernel.submit(cell):
                self._kernel = self._start(self._kernel.unreported_end)

    def restart(self):
        with self._lock:
            self._check_present()
            self._kernel.stop("The context was restarted.")
            self._kernel = self._start()

    def remove(self):
        with self._lock:
            self._is_removed = True
            self._kernel.stop("The context was removed.")

    def _check_present(self):
        if self._is_removed:
            raise Refusal(404, f"Context {self.id} not found.")

    def _start(self, notice=None):
        try:
            # Code may have removed the directory, and the context must still come back.
            os.makedirs(self.cwd, exist_ok=True)
            return Kernel(self.language, self.cwd, self._environment, notice)
        except OSError as error:
            raise Refusal(500, f"Cannot start a {self.language.name} kernel: {error}") from None


class Contexts:
    def __init__(self):
        self._languages = {language.name: language for language in (Python(), Bash())}
        self._environment = SandboxEnvironment()
        self._by_id = {}
        self._defaults = {}
        # Held while a kernel starts, so looking up a context does without it.
        self._creating = threading.RLock()

    def all(self):
        return list(self._by_id.values())

    def get(self, context_id):
        context = self._by_id.get(context_id)
        if not context:
            raise Refusal(404, f"Context {context_id} not found.")
        return context

    def default(self, language_name):
        name = self._language(language_name).name
        if context := self._by_id.get(self._defaults.get(name)):
            return context
        with self._creating:
            context = self._by_id.get(self._defaults.get(name)) or self._add(name, DEFAULT_DIRECTORY)
            self._defaults[name] = context.id
            return context

    def create(self, language_name, cwd):
        cwd = os.path.join(DEFAULT_DIRECTORY, cwd) if cwd else DEFAULT_DIRECTORY
        if not os.path.isdir(cwd):
            raise Refusal(400, f"cwd {cwd!r} is not a directory.")
        with self._creating:
            if len(self._by_id) >= CONTEXTS_MAX:
                raise Refusal(429, f"A sandbox may have {CONTEXTS_MAX} contexts. Remove one first.")
            return self._add(language_name, cwd)

    def remove(self, context_id):
        context = self.get(context_id)
        self._by_id.pop(context_id, None)
        context.remove()

    def _add(self, language_name, cwd):
        context = Context(self._language(language_name), cwd, self._environment)
        self._by_id[context.id] = context
        return context

    def _language(self, spelling):
        name = (spelling or "python").strip().lower()
        language = self._languages.get(ALIASES.get(name, name))
        if not language:
            raise Refusal(400, f"This template runs python and bash, not {spelling!r}.")
        return language
