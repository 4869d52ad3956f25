// Reading the JSON schema that was typed or pasted.

import { parseObject } from "../lib/format.js";
import { t } from "../lib/i18n.js";

// Those that limit a value. A validator passes over any other key, so an object with none of them allows anything.
const KEYWORDS = `type enum const $ref anyOf oneOf allOf not if properties patternProperties additionalProperties
  required items prefixItems pattern`.split(/\s+/);
const TEXT_KEYWORDS = ["type", "const", "default", "title", "description", "format", "pattern"];
const TYPES = ["string", "number", "integer", "boolean", "array", "object"];

const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

/** Gives `schema`, and `strict` where one of OpenAI's wrappers around it had that. */
export function readSchema(text) {
  const { schema, strict } = unwrapped(parsed(text));
  const entries = Object.entries(schema);
  const namesFields = entries.some(([key, value]) => TYPES.includes(value) && !TEXT_KEYWORDS.includes(key));
  if (namesFields || !KEYWORDS.some((key) => key in schema)) {
    const example = '{"type": "object", "properties": {"subject": {"type": "string"}}}';
    throw unusable(t("This is JSON, but no JSON schema. Write one like {example}, or empty the field.", { example }));
  }
  return strict === undefined ? { schema } : { schema, strict };
}

function parsed(text) {
  try {
    return parseObject(text);
  } catch ({ message: reason }) {
    throw unusable(t("The JSON schema cannot be read: {reason}. Mend it, or empty it.", { reason }));
  }
}

function unwrapped(value, strict) {
  if (value.type === "json_object") return { schema: { type: "object" } };
  const isSchema = value.type !== "json_schema" && KEYWORDS.some((key) => key in value);
  const inner = !isSchema && [value.response_format, value.json_schema, value.schema].find(isObject);
  return inner ? unwrapped(inner, value.strict ?? strict) : { schema: value, strict };
}

const unusable = (message) => Object.assign(new Error(message), { param: "response_format" });
