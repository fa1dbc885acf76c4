//! The cost of parsing a long reply.

use serde_json::json;

use crate::common::notations::*;
use crate::common::reading::Reply;

/// A cost that grew with the square of a reply's length would take minutes here.
#[test]
fn a_reply_of_half_a_megabyte_is_parsed_like_a_short_one() {
    for family in [&HERMES, &QWEN_XML, &HARMONY, &GEMMA, &GLM_4_7] {
        let parser = family.model().prompt(&conversation()).parser;
        let call = family.call("patch", &json!({"input": "@"}));
        let (head, tail) = call.split_once('@').unwrap();
        let long = |unit: &str| unit.repeat((1 << 19) / unit.len());
        for (reply, calls) in [
            (family.reply(&format!("{head}{}{tail}", long("a "))), 1),
            (family.reply(&format!("{}{call}", long(" "))), 1),
            (format!("{}{}", family.reasoning[0], long(&format!("{head}\n"))), 0),
        ] {
            let whole = Reply::read(parser.clone(), [&*reply], false);
            let chunks = reply.as_bytes().chunks(4).map(|chunk| str::from_utf8(chunk).unwrap());
            assert!(Reply::read(parser.clone(), chunks, false) == whole);
            assert!(whole.calls().as_array().unwrap().len() >= calls, "{}", family.template);
        }
    }
}
