import { z } from "zod";

const QUANTITY = /^\+?(\d+\.?\d*|\.\d+)(?:[eE]([+-]?\d+)|([KMGTPE])i|([numkMGTPE]))?$/;
const DECIMAL_EXPONENTS: Record<string, number> = { n: -9, u: -6, m: -3, k: 3, M: 6, G: 9, T: 12, P: 15, E: 18 };

function amountOf(text: string): number {
  const [, digits, exponent = 0, binary, decimal] = QUANTITY.exec(text) ?? [];
  if (binary) return Number(digits) * 1024 ** ("KMGTPE".indexOf(binary) + 1);
  return Number(`${digits}e${decimal ? DECIMAL_EXPONENTS[decimal] : exponent}`);
}

/** Kubernetes's way to write an amount. */
export const quantity = z
  .union([z.string().max(64), z.number()])
  .transform((value) => amountOf(String(value)))
  .refine(Number.isFinite, "give a quantity such as 500m, 2 or 1Gi");
