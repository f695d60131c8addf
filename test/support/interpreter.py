"""Drives the code interpreter through Python's SDK, and prints what it saw as JSON."""

import json

from e2b import TimeoutException
from e2b_code_interpreter import Sandbox

with Sandbox.create(envs={"PLACE": "sandbox"}, timeout=600) as sandbox:
    seen = {}
    table = sandbox.run_code("import pandas as pd; x = 41; pd.DataFrame({'a': [1.5, None]})").results[0]
    seen["table"] = [table.data, sorted(table.formats())]
    lines = []
    code = "import os; print(os.environ['PLACE'], os.environ['CALL'])"
    sandbox.run_code(code, envs={"CALL": "call"}, on_stdout=lambda message: lines.append(message.line))
    seen["lines"] = lines
    try:
        sandbox.run_code("import time; time.sleep(600)", timeout=1)
    except TimeoutException:
        seen["after timeout"] = sandbox.run_code("x + 1").text
    context = sandbox.create_code_context(language="bash", cwd="/tmp")
    seen["bash"] = sandbox.run_code("y=1; pwd", context=context).logs.stdout
    sandbox.restart_code_context(context)
    failed = sandbox.run_code("echo ${y:-unset}; (exit 3)", context=context)
    seen["restarted"] = [failed.logs.stdout, failed.error.value]
    sandbox.remove_code_context(context)
    seen["contexts"] = [context.language for context in sandbox.list_code_contexts()]
    print(json.dumps(seen))
