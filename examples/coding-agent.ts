// A coding agent's loop: a model proposes a command, the sandbox runs it, and the output goes back to the model.
// MODEL_URL is any server with OpenAI's chat API, such as http://127.0.0.1:11434/v1. MODEL_KEY is optional.
import { CommandExitError, Sandbox } from "e2b";

const { MODEL_URL, MODEL_NAME, MODEL_KEY = "" } = process.env;
if (!MODEL_URL || !MODEL_NAME) throw new Error("Set MODEL_URL and MODEL_NAME.");
const TURNS_MAX = 10;
const TEST = "python -B -c 'from stats import median; assert median([3, 1, 2]) == 2'";

const messages = [
  { role: "system", content: "You work in a Linux shell. Answer with one bash command, and nothing else." },
  { role: "user", content: `Fix stats.py so that this passes: ${TEST}` },
];

async function askModel(): Promise<string> {
  const response = await fetch(`${MODEL_URL}/chat/completions`, {
    method: "POST",
    headers: { "content-type": "application/json", authorization: `Bearer ${MODEL_KEY}` },
    body: JSON.stringify({ model: MODEL_NAME, messages }),
  });
  if (!response.ok) throw new Error(`The model answered ${response.status}: ${await response.text()}`);
  const { choices } = (await response.json()) as { choices: { message: { content: string } }[] };
  return choices[0].message.content.replace(/^```.*$/gm, "").trim();
}

const sandbox = await Sandbox.create({ timeoutMs: 600_000 });
// A command that fails is news for the model, not an error of this program.
const run = (command: string) =>
  sandbox.commands.run(command).catch((error) => (error instanceof CommandExitError ? error : Promise.reject(error)));
try {
  await sandbox.files.write("stats.py", "def median(values):\n    return values[len(values) // 2]\n");
  for (let turn = 1; (await run(TEST)).exitCode !== 0; turn++) {
    if (turn > TURNS_MAX) throw new Error(`The test still fails after ${TURNS_MAX} turns.`);
    const command = await askModel();
    console.log(`$ ${command}`);
    const { exitCode, stdout, stderr } = await run(command);
    messages.push(
      { role: "assistant", content: command },
      { role: "user", content: `Exit code ${exitCode}\n${(stdout + stderr).slice(-4000)}` },
    );
  }
  console.log(`The test passes with:\n${await sandbox.files.read("stats.py")}`);
} finally {
  await sandbox.kill();
}
