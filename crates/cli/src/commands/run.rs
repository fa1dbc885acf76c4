//! `outcore run`: one answer, or the start of a chat.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use outcore::{ChatTemplate, Conversation, Grammar, Message, Options, Prompt, Request, Setup};
use serde_json::{Value, json};

use super::chat;
use super::session::{Echo, Reply, Session, template};
use crate::editor::History;
use crate::flags::{DraftFlags, ModelArg, OrUnset, PlanFlags, SamplingFlags};
use crate::terminal::usage;
use crate::{input, piped, report, terminal};

/// How many of the best ids `--json` lists for each token.
const TOP_LOGPROBS: usize = 5;
/// The tokens of an answer that memory is laid out for from the start.
const USUAL_ANSWER: usize = 512;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Answer this once, followed by any piped input. Piped input alone does too; with neither, a chat starts
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Answer the text in this file once
    #[arg(short, long, conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// Answer a JSON list of messages, each with a role and a content
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "file", "raw", "system"])]
    messages: Option<PathBuf>,
    /// Continue the ids in this file
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["prompt", "file", "messages", "system", "chat_template_file"])]
    tokens: Option<PathBuf>,
    /// Continue the text as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "chat_template_file"])]
    raw: bool,
    /// The system prompt
    #[arg(long, alias = "system-prompt", value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// A Jinja template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    /// The most tokens in an answer. -1 is no limit
    #[arg(short, long, value_name = "N", default_value = "-1")]
    n_predict: OrUnset<usize>,
    /// Go on past the tokens that end an answer
    #[arg(long)]
    ignore_eos: bool,
    /// Answer with JSON that is valid under this schema. {} is any JSON
    #[arg(short, long, value_name = "SCHEMA", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    json_schema: Option<Value>,
    /// The same, with the schema in a file
    #[arg(long, value_name = "FILE", conflicts_with = "json_schema")]
    json_schema_file: Option<PathBuf>,
    /// Print one JSON object, with the ids and their log probabilities
    #[arg(long)]
    json: bool,
    /// In a chat, neither read nor save the history of typed messages
    #[arg(long)]
    no_history: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    plan: PlanFlags,
    #[command(flatten)]
    draft: DraftFlags,
}

/// What there is to answer.
enum Input {
    Ids(Vec<u32>),
    Raw(String),
    Messages(Vec<Message>),
    /// Whatever the user will type.
    Chat,
}

pub fn execute(args: Args) -> Result<()> {
    // The user's own input is checked first, since a model may have to be downloaded.
    args.sampling.check()?;
    let mut notes = args.unused_settings();
    let input = args.read_prompt(&mut notes)?;
    let schema = args.schema()?;
    let source = args.chat_template_file.as_deref().map(input::text).transpose()?;
    let model = args.model.open_for_drafts(&args.plan, &args.draft)?;
    let request = Request {
        max_tokens: args.n_predict.0,
        sampling: args.sampling.for_model(&model)?,
        ignore_eos: args.ignore_eos,
        top_logprobs: if args.json { TOP_LOGPROBS } else { 0 },
        ..Request::new(Vec::new())
    };
    let options = args.draft.added_to(&model, args.plan.options()?)?;
    let setup = |expected_tokens| Setup::new(&model, &Options { expected_tokens, ..options.clone() });
    let tokenizer = model.tokenizer()?;
    let raw = |ids| {
        let grammar = schema.as_ref().map(|schema| Grammar::json(tokenizer, schema)).transpose()?;
        Ok::<_, anyhow::Error>(Prompt::raw(ids, grammar))
    };
    let in_chat = |template: &ChatTemplate, messages: &[Message]| {
        let conversation =
            Conversation { messages: messages.to_vec(), schema: schema.clone(), ..Conversation::default() };
        Ok(template.prompt(tokenizer, &conversation)?)
    };
    let prompt = match input {
        Input::Ids(ids) => raw(ids)?,
        Input::Raw(text) => raw(tokenizer.encode_prompt(&text)?)?,
        Input::Messages(messages) => in_chat(&template(&model, source)?, &messages)?,
        Input::Chat => {
            let template = template(&model, source)?;
            terminal::notices(notes);
            let history = if args.no_history { History::Unsaved } else { History::Saved };
            return chat::hold(setup(0)?, args.opening(), |messages| in_chat(&template, messages), request, history);
        }
    };
    let setup = setup(prompt.ids.len() + request.max_tokens.unwrap_or(usize::MAX).min(USUAL_ANSWER))?;
    setup.check_prompt(&prompt.ids)?;
    let session = Session::load(setup)?;
    terminal::notices(notes);
    answer_once(session, prompt, &request, args.json)
}

fn answer_once(mut session: Session, prompt: Prompt, request: &Request, as_json: bool) -> Result<()> {
    let ids = prompt.ids.clone();
    let echo = if as_json { Echo::Off } else { Echo::On };
    let Reply { text, reasoning, generation } = session.answer(prompt, request, echo)?;
    session.interrupt.as_error()?;
    if as_json {
        terminal::print_line(json!({
            "text": text,
            "reasoning": reasoning,
            "prompt_tokens": ids,
            "tokens": generation.tokens,
            "top_logprobs": generation.top_logprobs,
            "logits_digest": generation.logits_digest,
            "cached_tokens": generation.cached_tokens,
            "speculation": report::speculation_json(generation.speculation),
            "prefill_seconds": generation.prefill_time.as_secs_f64(),
            "decode_seconds": generation.decode_time.as_secs_f64(),
            "peak_bytes": report::usage_json(&session.engine.peak_bytes()),
            "device": session.engine.device(),
            "seed": request.sampling.seed,
        }))?;
    }
    Ok(())
}

impl Args {
    /// The messages before the user's first.
    fn opening(&self) -> Vec<Message> {
        self.system.iter().map(|text| Message::new("system", text)).collect()
    }

    fn schema(&self) -> Result<Option<Value>> {
        let read = |path| input::json(path, r#"give a JSON schema, such as {"type": "object"}"#);
        Ok(self.json_schema_file.as_deref().map(read).transpose()?.or(self.json_schema.clone()))
    }

    /// Notes on settings that another one overrides. Only the config file can set both of such a pair.
    fn unused_settings(&self) -> Vec<String> {
        let tokens = ("tokens", self.tokens.is_some());
        let messages = ("messages", self.messages.is_some());
        let prompt = ("prompt", self.prompt.is_some());
        let raw = ("raw", self.raw);
        let overridden_by = [
            (messages, &[tokens][..]),
            (prompt, &[tokens, messages]),
            (("file", self.file.is_some()), &[tokens, messages, prompt]),
            (raw, &[messages]),
            (("system", self.system.is_some()), &[tokens, messages, raw]),
            (("chat-template-file", self.chat_template_file.is_some()), &[tokens, raw]),
            (("json-schema", self.json_schema.is_some()), &[("json-schema-file", self.json_schema_file.is_some())]),
        ];
        let note = |&((name, is_set), others): &((&str, bool), &[(&str, bool)])| {
            let (other, _) = others.iter().find(|(_, is_other_set)| is_set && *is_other_set)?;
            Some(format!("the config file sets both {name} and {other}, so {name} is not used"))
        };
        overridden_by.iter().filter_map(note).collect()
    }

    /// What is piped in beside the prompt that a flag gives.
    fn piped(&self, notes: &mut Vec<String>) -> Result<String> {
        let files = [&self.file, &self.messages, &self.tokens, &self.json_schema_file, &self.chat_template_file];
        let files: Vec<&Path> = files.into_iter().filter_map(|path| path.as_deref()).collect();
        let patience = if self.prompt.is_some() { piped::PATIENCE } else { piped::GLANCE };
        Ok(self.tidied(&piped::text(&files, patience, notes)?))
    }

    /// A message does not include the blank lines that a file has around it.
    fn tidied(&self, saved: &str) -> String {
        let text = saved.replace("\r\n", "\n");
        if self.raw { text } else { text.trim_start_matches('\n').trim_end().to_owned() }
    }

    fn read_prompt(&self, notes: &mut Vec<String>) -> Result<Input> {
        if let Some(path) = &self.tokens {
            let ids = input::ids(path)?;
            ensure!(
                self.piped(notes)?.trim().is_empty(),
                "--tokens cannot be followed by piped text\n  put its ids in the file, or add <{}",
                outcore_system::NULL_DEVICE
            );
            return Ok(Input::Ids(ids));
        }
        if let Some(path) = &self.messages {
            let mut saved = input::messages(path)?;
            notes.append(&mut saved.notes);
            add_user_text(&mut saved.messages, &self.piped(notes)?);
            return Ok(Input::Messages(saved.messages));
        }
        let (text, piped) = match (&self.prompt, &self.file) {
            (Some(text), _) => (text.clone(), self.piped(notes)?),
            (None, Some(file)) => (self.tidied(&input::text(file)?), self.piped(notes)?),
            (None, None) if !io::stdin().is_terminal() => (String::new(), self.tidied(&input::standard_input()?)),
            (None, None) if self.raw || self.json => {
                return Err(usage("--raw and --json answer once, and there is no prompt\n  give -p TEXT or -f FILE"));
            }
            (None, None) => return Ok(Input::Chat),
        };
        if self.raw {
            return Ok(Input::Raw(text + &piped));
        }
        ensure!(
            !text.is_empty() || !piped.is_empty(),
            "the prompt is empty\n  give -p TEXT or -f FILE, or run in a terminal to chat"
        );
        let mut messages = self.opening();
        add_user_text(&mut messages, &text);
        add_user_text(&mut messages, &piped);
        Ok(Input::Messages(messages))
    }
}

/// Adds a paragraph to the last message if that is the user's, and otherwise a message.
fn add_user_text(messages: &mut Vec<Message>, text: &str) {
    match messages.last_mut() {
        _ if text.is_empty() => {}
        Some(last) if last.role == "user" => last.content.extend(["\n\n", text]),
        _ => messages.push(Message::new("user", text)),
    }
}

#[cfg(test)]
mod tests {
    use outcore::{Device, Error, Model};
    use outcore_system::Signal;

    use super::*;

    #[test]
    fn ctrl_c_between_the_load_and_the_answer_counts_even_if_one_step_ends_it() {
        Signal::CtrlC.stop_ignoring().unwrap();
        let tiny = outcore_test_models::tiny("qwen3");
        let model = Model::open(tiny.as_ref()).unwrap();
        let options = Options { device: Device::Cpu, ..Options::default() };
        let session = Session::load(Setup::new(&model, &options).unwrap()).unwrap();
        let request = Request { max_tokens: Some(1), ..Request::new(Vec::new()) };
        Signal::CtrlC.raise().unwrap();
        let error = answer_once(session, Prompt::raw(vec![1, 2, 3], None), &request, true).unwrap_err();
        assert!(matches!(error.downcast_ref(), Some(Error::Interrupted)), "{error}");
    }
}
