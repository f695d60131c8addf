import { codeOf, messageOf } from "@varve/native/portable";
import { ImageError } from "../errors.ts";

const ATTEMPTS = 6;
const UNREACHABLE = new Set(["ECONNREFUSED", "ENOTFOUND", "EAI_AGAIN", "ENETUNREACH", "EHOSTUNREACH"]);

/** A registry that was never reached is more likely misspelt than restarting, so it does not get the whole deadline. */
export class FirstContact {
  #attemptsLeft = ATTEMPTS;

  async watch<T>(attempt: Promise<T>, what: string): Promise<T> {
    try {
      const result = await attempt;
      this.#attemptsLeft = Infinity;
      return result;
    } catch (cause) {
      if (!UNREACHABLE.has(codeOf(cause) ?? "") || --this.#attemptsLeft > 0) throw cause;
      const reason = messageOf(cause) || codeOf(cause);
      throw new ImageError("IMAGE_REGISTRY", `Cannot reach the registry of ${what}: ${reason}.`, { cause });
    }
  }
}
