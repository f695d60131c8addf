/** Edits between two words, where swapping neighbours is one. */
function distance(from: string, to: string): number {
  const rows = [Array.from({ length: to.length + 1 }, (_, column) => column)];
  for (let i = 1; i <= from.length; i++) {
    const row = [i];
    for (let j = 1; j <= to.length; j++) {
      row[j] = Math.min(rows[i - 1][j] + 1, row[j - 1] + 1, rows[i - 1][j - 1] + Number(from[i - 1] !== to[j - 1]));
      if (i > 1 && j > 1 && from[i - 1] === to[j - 2] && from[i - 2] === to[j - 1]) {
        row[j] = Math.min(row[j], rows[i - 2][j - 2] + 1);
      }
    }
    rows.push(row);
  }
  return rows[from.length][to.length];
}

const WORD_LENGTH_MAX = 100;
const SLIPS_MAX = 2;
const STEM_LENGTH_MIN = 4;

/** `isClose` if the word is a slip or two away, or is a part of the name or has it as a part. */
export function nearest(word: string, names: Iterable<string>): { name: string; isClose: boolean } {
  const typed = word.slice(0, WORD_LENGTH_MAX).toLowerCase().replaceAll("_", "-");
  const [best] = [...names]
    .map((name) => {
      const edits = distance(typed, name);
      const [shorter, longer] = [typed, name].sort((a, b) => a.length - b.length);
      const isPart = shorter.length >= STEM_LENGTH_MIN && (longer.startsWith(shorter) || name.endsWith(typed));
      const isSlip = edits <= Math.min(SLIPS_MAX, shorter.length / 2);
      return { name, edits, rank: isSlip ? 0 : isPart ? 1 : 2 };
    })
    .sort((a, b) => a.rank - b.rank || a.edits - b.edits);
  return { name: best.name, isClose: best.rank < 2 };
}
