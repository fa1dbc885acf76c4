//! A schema, and requests that must follow it.

use outcore::{Grammar, Model, Request, Sampling};
use serde_json::{Value, json};

use crate::fixtures::*;

pub fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "the name of the harbour, as the café has it": {"type": "string", "maxLength": 6},
            "tide": {"enum": ["rising", "falling"]},
            "crates": {"type": "array", "items": {"type": "integer", "minimum": 3, "maximum": 40}, "maxItems": 3},
        },
        "required": ["the name of the harbour, as the café has it", "tide", "crates"],
        "additionalProperties": false,
    })
}

pub fn constrained(model: &Model, seed: u64) -> Request {
    let grammar = Some(Grammar::json(model.tokenizer().unwrap(), &schema()).unwrap());
    let sampling = Sampling { seed, temperature: 2.0, repeat_penalty: 1.1, ..Sampling::default() };
    Request { grammar, sampling, top_logprobs: 2, ..Request::new(seeded(3, 21)) }
}
