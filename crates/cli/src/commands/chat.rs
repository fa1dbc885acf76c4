//! `outcore run` in a terminal: a conversation over one sequence, so that each turn reads only what is new.

use anyhow::{Result, anyhow};
use outcore::{Error, Message, Prompt, Request, Setup, TextError};

use super::session::{Echo, Session};
use crate::editor::{Editor, History};
use crate::terminal;

const CLEAR: &str = "/clear";
const EXIT: &str = "/exit";

/// Chats until the input ends. Each turn is `request` with the whole conversation, through `encode`, as its prompt.
pub fn hold(
    setup: Setup,
    opening: Vec<Message>,
    encode: impl Fn(&[Message]) -> Result<Prompt>,
    request: Request,
    history: History,
) -> Result<()> {
    // A template that cannot take a first turn, or a context that cannot hold one, shows before the load.
    setup.check_prompt(&encode(&[&opening[..], &[Message::new("user", "Hi")]].concat())?.ids)?;
    // The editor comes first, so that a paste during a long load stays whole.
    let mut editor = Editor::new(history)?;
    let mut session = Session::load(setup)?;
    terminal::note(format_args!(
        "Ctrl-C stops an answer, Ctrl-D or {EXIT} ends the chat, and {CLEAR} starts a new one."
    ));

    let mut messages = opening.clone();
    loop {
        terminal::note("");
        let Some(line) = editor.read()? else { return Ok(()) };
        session.interrupt.clear();
        match line.trim() {
            "" => {}
            EXIT => return Ok(()),
            CLEAR => messages.clone_from(&opening),
            _ => {
                editor.remember(&line)?;
                messages.push(Message::new("user", line));
                match turn(&mut session, &messages, &encode, &request)? {
                    Some(answer) => messages.push(Message::new("assistant", answer)),
                    None => drop(messages.pop()),
                }
                // At a dumb terminal's prompt, the next Ctrl-C would count as the second.
                session.interrupt.clear();
            }
        }
    }
}

/// Gives `None` where the last message got no answer, and the chat goes on without it.
fn turn(
    session: &mut Session,
    messages: &[Message],
    encode: impl Fn(&[Message]) -> Result<Prompt>,
    request: &Request,
) -> Result<Option<String>> {
    match encode(messages).and_then(|prompt| session.answer(prompt, request, Echo::On)) {
        Ok(reply) => Ok((!reply.generation.tokens.is_empty()).then_some(reply.text)),
        Err(error) if error.is::<TextError>() || matches!(error.downcast_ref(), Some(Error::PromptTooLong { .. })) => {
            terminal::error(&anyhow!("{error}\n  the message was dropped, and {CLEAR} starts a new chat"));
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
