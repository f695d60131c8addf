// What a template remembers of its making. The local records and the repository's documents both hold this shape.
import { z } from "zod";
import { textMapSchema } from "../content.ts";

export const DEFAULT_TEAM = "default";

/** A line for the login shell, or a program and its arguments. */
const commandSchema = z.union([z.string(), z.array(z.string()).min(1)]);

export type Command = z.infer<typeof commandSchema>;

export const detailsSchema = z.object({
  /** Whether every team may start it. */
  public: z.boolean().optional(),
  buildId: z.string().optional(),
  startCommand: commandSchema.optional(),
  readyCommand: commandSchema.optional(),
  /** Who those two ran as, and where. By default the template's user, in its directory. */
  startedAs: z.object({ user: z.string(), cwd: z.string() }).optional(),
  /** Variables that its build and its start command had, and its sandboxes do not. */
  buildEnv: textMapSchema.optional(),
  /** Whether it has the user and the tools that E2B gives every template. */
  provisioned: z.boolean().optional(),
});

export type Details = z.infer<typeof detailsSchema>;
