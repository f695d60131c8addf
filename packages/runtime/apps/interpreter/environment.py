"""The sandbox's variables. The host writes them before it connects: see src/apps/environment.ts."""

import json
import os

PATH = "/run/varve/interpreter/environment-1.json"


class SandboxEnvironment:
    def __init__(self):
        os.makedirs(os.path.dirname(PATH), exist_ok=True)

    def read(self):
        try:
            with open(PATH, "rb") as file:
                return json.loads(file.read())
        except (OSError, ValueError):
            return {}
