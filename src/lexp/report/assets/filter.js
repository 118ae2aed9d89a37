// The filter's language: words, key=value with alternatives after commas, quotes, and a minus for "not".

const wordsOf = (text) => text.split(/[^\p{L}\p{N}.]+/u).filter(Boolean);
const sameValue = (own, wanted) => own === wanted || (own !== "" && Number(own) === Number(wanted));
const startsAWord = (text, word) => ` ${wordsOf(text).join(" ")}`.includes(` ${wordsOf(word).join(" ") || word}`);

const searchable = new Map(
  data.rows.map((row) => {
    const lower = (texts) => texts.map((text) => text.toLowerCase());
    const fields = new Map(Object.entries(row.fields).map(([key, values]) => [key.toLowerCase(), lower(values)]));
    const named = lower([row.method ?? row.label, ...Object.values(row.settings ?? {})]);
    return [row, { fields, named, values: [...fields.values()].flat(), notes: lower(row.notes ?? []) }];
  }),
);
const filterKeys = new Set(["fits", ...[...searchable.values()].flatMap(({ fields }) => [...fields.keys()])]);

// A word is taken in the strictest sense that any row meets, so that lora finds neither qlora nor lora_fa.
const SENSES = [
  ({ named }, word) => named.some((own) => sameValue(own, word)),
  ({ values }, word) => values.some((own) => sameValue(own, word)),
  ({ values }, word) => values.some((own) => wordsOf(own).includes(word)),
  ({ values }, word) => values.some((own) => startsAWord(own, word)),
  ({ notes }, word) => notes.some((note) => startsAWord(note, word)),
];

function termsOf(text) {
  return (
    text
      .toLowerCase()
      .replace(/[“”]/g, '"')
      .match(/(?:"[^"]*"?|[^\s"])+/g) ?? []
  ).map((term) => {
    const [, minus, key, wanted] = term.match(/^(-?)(?:([^="]+)=)?(.*)$/s);
    return { excludes: Boolean(minus), key, wanted: wanted.replaceAll('"', "") };
  });
}

function testFor({ key, wanted }, limit) {
  if (!key) {
    const sense = SENSES.find((meets) => data.rows.some((row) => meets(searchable.get(row), wanted)));
    return (row) => Boolean(sense?.(searchable.get(row), wanted));
  }
  const options = [wanted, ...wanted.split(",")].filter(Boolean);
  const fits = (row) => (row.held == null ? [] : [isOver(row, limit) ? "no" : "yes"]);
  const same = key === "id" ? (own, option) => own.startsWith(option) : sameValue;
  return (row) =>
    (key === "fits" ? fits(row) : (searchable.get(row).fields.get(key) ?? [])).some((own) =>
      options.some((option) => same(own, option)),
    );
}

// A term that is still being typed, such as "batch=" or "-", filters nothing.
function filtered(text, limit) {
  const tests = termsOf(text)
    .filter(({ wanted }) => wanted)
    .map((term) => [testFor(term, limit), term.excludes]);
  return data.rows.filter((row) => tests.every(([test, excludes]) => test(row) !== excludes));
}

function whyNoRows(text) {
  const unknown = termsOf(text).find(({ key }) => key && !filterKeys.has(key));
  return unknown
    ? `The filter knows no “${unknown.key}”. It knows ${[...filterKeys].sort().join(", ")}.`
    : "No row matches.";
}
