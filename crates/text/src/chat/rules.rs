//! The grammar of a reply, for a conversation that limits it. Reasoning stays free.

use serde_json::{Value, json};

use super::argument_rules::ArgumentRules;
use super::lark::{ANY, Lark, lacking, quoted};
use super::loosen::{TrialBudget, loosen};
use super::notation::{ID_LENGTH, Id, IdForm, Notation, Reasoning};
use super::signature::{Signature, arguments_schema};
use super::{ChatFormat, Conversation, ReplyStart, Tool};
use crate::grammar::json_rule;
use crate::{Error, Grammar, Tokenizer};

pub(crate) struct ReplyGrammar {
    /// `None` where the conversation does not limit its reply.
    pub grammar: Option<Grammar>,
    /// For each tool, the signature that the grammar holds its calls to, if any.
    pub enforced: Vec<Option<Signature>>,
}

pub(crate) fn grammar(
    tokenizer: &Tokenizer,
    chat_format: ChatFormat,
    reply_start: ReplyStart,
    conversation: &Conversation,
) -> Result<ReplyGrammar, Error> {
    let Conversation { tools, must_call, schema, continues, .. } = conversation;
    if !conversation.needs_grammar() {
        return Ok(ReplyGrammar { grammar: None, enforced: vec![None; tools.len()] });
    } else if *continues && (*must_call || schema.is_some()) {
        return Err(Error::grammar("the reply has been started already"));
    }
    // A forced call leaves the schema out of the grammar, and it must still be one.
    schema.iter().filter(|_| *must_call).try_for_each(|schema| Grammar::json(tokenizer, schema).map(drop))?;
    let schema_len = conversation.schema_len();
    let compile = |start: &dyn Fn(&mut Rules) -> Result<String, Error>| {
        let mut rules = Rules { inner: ArgumentRules::new(Lark::new(tokenizer), chat_format.notation), chat_format };
        let start = start(&mut rules)?;
        Grammar::for_schemas(tokenizer, &rules.inner.lark.source(&start), schema_len)
    };
    let is_enforced = |tool: &Tool| conversation.enforces(tool);
    let whole = |tool: &Tool| is_enforced(tool).then(|| Signature::enforced(&arguments_schema(tool)?)).transpose();
    if let Ok(signatures) = tools.iter().map(whole).collect::<Result<Vec<_>, _>>()
        && let Ok(grammar) = compile(&|rules| rules.reply(reply_start, conversation, &signatures))
    {
        return Ok(ReplyGrammar { grammar: Some(grammar), enforced: signatures });
    }

    // Each tool is compiled alone, to find the tools that are at fault.
    let alone = |schema: &Value| {
        let signature = Signature::enforced(schema)?;
        compile(&|rules| rules.inner.arguments(Some(&signature), "")).map(|_| signature)
    };
    let mut budget = TrialBudget::default();
    let mut signatures = Vec::new();
    for tool in tools {
        signatures.push(match is_enforced(tool).then(|| alone(&arguments_schema(tool)?)).transpose() {
            Ok(signature) => signature,
            Err(Error::Grammar(cause)) if tool.strict => {
                return Err(Error::Grammar(format!("in the strict tool {}, {cause}", tool.name())));
            }
            Err(_) => loosen(&arguments_schema(tool).unwrap_or(json!({})), &mut budget, |part| alone(part).ok()),
        });
    }
    let grammar = compile(&|rules| rules.reply(reply_start, conversation, &signatures))?;
    Ok(ReplyGrammar { grammar: Some(grammar), enforced: signatures })
}

struct Rules<'a> {
    inner: ArgumentRules<'a, 'a>,
    chat_format: ChatFormat,
}

impl<'a> Rules<'a> {
    fn lark(&mut self) -> &mut Lark<'a> {
        &mut self.inner.lark
    }

    fn reply(
        &mut self,
        reply_start: ReplyStart,
        conversation: &Conversation,
        signatures: &[Option<Signature>],
    ) -> Result<String, Error> {
        let Conversation { must_call, schema, .. } = conversation;
        let reasoning = self.chat_format.reasoning;
        let in_channel = self.chat_format.has_headers() && reply_start == ReplyStart::Answer;
        let calls = if in_channel { None } else { self.calls(conversation, signatures)? };
        if *must_call && calls.is_none() {
            return Err(Error::grammar("a call is required, and no tool is allowed"));
        }
        let mut alternatives = Vec::new();
        alternatives.extend(calls.as_ref().map(|calls| format!("{} {calls}", self.inner.lark.marks(&self.lead()))));
        let text = match schema {
            _ if *must_call => None,
            Some(schema) => Some(self.lark().rule(json_rule(schema)?)),
            None if self.chat_format.has_headers() => Some(self.message(calls.as_deref())),
            None => {
                // Where a call has a mark, the text that leads up to that may be empty.
                alternatives.retain(|_| self.chat_format.notation.is_unmarked());
                Some(self.free_text(conversation, calls.as_deref()))
            }
        };
        let header =
            reasoning.filter(|_| self.chat_format.has_headers() && !in_channel).map_or("", |it| it.answer.open);
        alternatives.extend(text.map(|text| format!("{} {text}", self.inner.lark.marks(header))));
        let answer = self.lark().rule(alternatives.join(" | "));

        let Some(Reasoning { marks, .. }) = reasoning.filter(|_| reply_start != ReplyStart::Answer) else {
            return Ok(answer);
        };
        // The first mark of those that close the reasoning ends it, and the rest is forced.
        let close = marks.close.trim_start();
        let (first, rest) = close.split_at(close.find(['>', ']']).map_or(close.trim_end().len(), |at| at + 1));
        let then = format!("{} {answer}", self.lark().marks(rest));
        let reasoned = match *must_call || schema.is_some() {
            true => format!("{} {then}", self.lark().until(first, "")),
            false => self.lark().until_or_end(first, &then),
        };
        Ok(match reply_start {
            ReplyStart::Free => format!("{} {reasoned} | {answer}", self.lark().marks(marks.open.trim_end())),
            _ => reasoned,
        })
    }

    /// The text of a message to the user. Where each call is a message of its own, `calls` may follow that.
    fn message(&mut self, calls: Option<&str>) -> String {
        let Notation { recipient, separator, .. } = *self.chat_format.notation;
        match (recipient.and(separator), calls) {
            (Some(separator), Some(calls)) => format!("{ANY} ({} {calls})?", self.lark().marks(separator)),
            _ => ANY.into(),
        }
    }

    /// What comes before the first call's name.
    fn lead(&self) -> String {
        [self.chat_format.notation.section.open, &self.call_lead()].concat()
    }

    /// What comes before each call's name. A recipient's mark and a JSON object's key are left to the call, so that
    /// they are one lexeme with the name. The lexer could not otherwise tell them from other headers or from text.
    fn call_lead(&self) -> String {
        let notation = self.chat_format.notation;
        match notation.recipient {
            Some(_) => String::new(),
            None if notation.is_json_object() => notation.call.open.into(),
            None => [notation.call.open, notation.function.open].concat(),
        }
    }

    /// All calls, from the end of [`Self::lead`] on.
    fn calls(
        &mut self,
        conversation: &Conversation,
        signatures: &[Option<Signature>],
    ) -> Result<Option<String>, Error> {
        let Notation { section, separator, .. } = self.chat_format.notation;
        let beside_json = conversation.schema.is_some() && self.chat_format.notation.is_unmarked();
        let allowed = conversation.tools.iter().zip(signatures).filter(|(tool, _)| tool.allowed);
        let functions = allowed.map(|(tool, signature)| self.function(tool.name(), signature.as_ref(), beside_json));
        let functions = functions.collect::<Result<Vec<_>, _>>()?;
        if functions.is_empty() {
            return Ok(None);
        }
        let one = self.lark().rule(functions.join(" | "));
        let more = separator.filter(|_| !conversation.one_call).map(|separator| {
            let lead = [separator, &self.call_lead()].concat();
            // Nemotron and Laguna end their last call's line too. That must not commit them to another call.
            let line_end = if lead.starts_with('\n') && section.close.is_empty() { r#""\n"?"# } else { "" };
            format!("({} {one})* {line_end}", self.lark().marks(&lead))
        });
        let close = self.lark().marks(section.close);
        Ok(Some(self.lark().rule(format!("{one} {} {close}", more.unwrap_or_default()))))
    }

    /// One tool's call, from its name on. If it starts `beside_json` that may be the answer, it has JSON's lexemes.
    fn function(&mut self, name: &str, signature: Option<&Signature>, beside_json: bool) -> Result<String, Error> {
        let notation = self.chat_format.notation;
        let Notation { recipient, call, function, name_end, id, .. } = notation;
        let lark = &self.inner.lark;
        let name = self.chat_format.written_name(name);
        let id = id.map(|Id { marks, form }| {
            let [open, close] = [marks.open, marks.close].map(|mark| lark.marks(mark));
            match form {
                IdForm::Random => format!("({open} /[a-zA-Z0-9]{{{ID_LENGTH}}}/ {close})?"),
                IdForm::Counter => format!("{open} /[0-9]{{1,6}}/ {close}"),
            }
        });
        let id = id.unwrap_or_default();
        let (head, last_id) = if beside_json {
            let key = name_end.trim_matches(['"', ',', ':', ' ']);
            let lexemes = ["{", "\"name\"", ": ", &format!("\"{name}\""), ", ", &quoted(key), ": "].map(quoted);
            (lexemes.join(" "), "")
        } else if notation.is_json_object() {
            (lark.around(function.open, &name, name_end), &*id)
        } else if let Some(recipient) = recipient {
            let header = lark.around(recipient.open, &name, recipient.close);
            (format!("{header} {}", lark.around(&[call.open, function.open].concat(), &name, name_end)), "")
        } else if id.is_empty() {
            (lark.around("", &name, name_end), "")
        } else {
            (format!("{} {id} {}", quoted(&name), lark.marks(name_end)), "")
        };
        Ok(format!("{head} {}", self.inner.arguments(signature, last_id)?))
    }

    /// Text that has no call but by way of `calls`.
    fn free_text(&mut self, conversation: &Conversation, calls: Option<&str>) -> String {
        let notation = self.chat_format.notation;
        let openers: Vec<&str> = notation.openers.iter().copied().chain(notation.bare_tags()).collect();
        // Free text must not take in the reasoning.
        let thinks = self.chat_format.reasoning.map(|reasoning| quoted(reasoning.marks.open.trim()));
        let start = thinks.map(|thinks| format!("& ~(/\\s*/ {thinks} {ANY})")).unwrap_or_default();
        let mut conditions: Vec<String> = openers.iter().map(|opener| lacking(&quoted(opener))).collect();
        let guarded = conversation.tools.iter().filter(|tool| tool.strict || !tool.allowed);
        let names: Vec<String> = guarded.map(|tool| quoted(&self.chat_format.written_name(tool.name()))).collect();
        if notation.is_unmarked() && !names.is_empty() {
            let names = names.join(" | ");
            conditions.push(lacking(&format!(r#"/"name" ?: ?"/ ({names}) /",[ \n]*"(arguments|parameters)"/"#)));
        }
        let conditions = format!("{start} {}", conditions.join(" "));
        let text = self.lark().terminal(format!("{ANY} {conditions}"));
        let lead = self.lead();
        let mut alternatives = vec![text.clone()];
        for (opener, calls) in openers.iter().filter_map(|&opener| Some((opener, calls?))) {
            let rest = [opener, openers[0]].into_iter().find_map(|mark| lead.split_once(mark)).map_or("", |it| it.1);
            // The lexer must prove that a lexeme can still end, which for a lazy one with more conditions takes it past
            // its limits. None are needed, since the first opener to come ends the text.
            let opened = match self.lark().split_at_control(opener) {
                Some(("", _)) => format!("{text} {}", self.lark().marks(opener)),
                Some(_) => self.lark().until(opener, &conditions),
                // A lazy lexeme would read on past the start of a call that has no mark.
                None if notation.is_unmarked() => continue,
                None => self.lark().until(opener, &start),
            };
            alternatives.push(format!("{opened} {} {calls}", self.lark().marks(rest)));
        }
        self.lark().rule(alternatives.join(" | "))
    }
}
