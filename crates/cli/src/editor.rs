//! The chat's line editor: `rustyline`, with a history that outlasts the chat and with each paste as one message.

use std::{env, io};

use anyhow::{Result, anyhow};
use rustyline::error::ReadlineError;
use rustyline::{
    Behavior, Cmd, ConditionalEventHandler, Config, DefaultEditor, Event, EventContext, EventHandler, KeyCode,
    KeyEvent, Modifiers, RepeatCount,
};

use crate::history::{HistoryFile, MAX_MESSAGES};
use crate::terminal;

/// Whether typed messages are kept from one chat to the next.
#[derive(Clone, Copy, PartialEq)]
pub enum History {
    Saved,
    Unsaved,
}

pub struct Editor {
    lines: DefaultEditor,
    /// `None` if the history is not saved, or no longer can be.
    file: Option<HistoryFile>,
}

impl Editor {
    pub fn new(history: History) -> Result<Self> {
        let config = Config::builder().max_history_size(MAX_MESSAGES)?.behavior(Behavior::PreferTerm).build();
        let mut lines = DefaultEditor::with_config(config)?;
        let key = |code| KeyEvent(code, Modifiers::NONE);
        lines.bind_sequence(key(KeyCode::Enter), EventHandler::Conditional(Box::new(PastedEnter)));
        // A console gives a pasted line feed as this key.
        lines.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::CTRL), Cmd::Newline);
        // Nothing is completed, and a paste without brackets would lose its tabs.
        lines.bind_sequence(key(KeyCode::Tab), Cmd::Insert(1, "\t".into()));
        let mut editor = Self { lines, file: None };
        if history == History::Saved {
            match HistoryFile::of_user().and_then(|file| Ok((file.messages()?, file))) {
                Ok((messages, file)) => {
                    for message in messages {
                        editor.lines.add_history_entry(message)?;
                    }
                    editor.file = Some(file);
                }
                Err(error) => editor.stop_saving(&error),
            }
        }
        bracket_pastes(true);
        Ok(editor)
    }

    /// What the user enters next, or `None` at the end of the input. Ctrl-C discards the text, which is then empty.
    pub fn read(&mut self) -> Result<Option<String>> {
        let line = self.lines.readline("> ");
        // `rustyline` has turned the brackets off, and text may be pasted while the model answers.
        bracket_pastes(true);
        match line {
            Ok(line) => Ok(Some(line)),
            Err(ReadlineError::Interrupted) => Ok(Some(String::new())),
            Err(ReadlineError::Eof) => Ok(None),
            Err(error) => Err(anyhow!("cannot read from the terminal: {error}\n  give -p TEXT or -f FILE")),
        }
    }

    /// Adds a message to the history.
    pub fn remember(&mut self, message: &str) -> Result<()> {
        self.lines.add_history_entry(message)?;
        if let Some(Err(error)) = self.file.as_ref().map(|file| file.add(message)) {
            self.stop_saving(&error);
        }
        Ok(())
    }

    fn stop_saving(&mut self, cause: &io::Error) {
        self.file = None;
        terminal::notices([format!(
            "this chat's history is not saved: {cause}\n  set XDG_STATE_HOME to another folder, or give --no-history"
        )]);
    }
}

impl Drop for Editor {
    fn drop(&mut self) {
        bracket_pastes(false);
    }
}

/// Sets the terminal's bracketed paste, in which it marks where a paste starts and ends.
fn bracket_pastes(on: bool) {
    let is_dumb = env::var_os("TERM").is_some_and(|name| name == "dumb");
    if outcore_system::HAS_BRACKETED_PASTE && !is_dumb {
        terminal::control(if on { "\x1b[?2004h" } else { "\x1b[?2004l" });
    }
}

/// Where a paste comes as keys, an Enter with more keys behind it is a line break in that paste.
struct PastedEnter;

impl ConditionalEventHandler for PastedEnter {
    fn handle(&self, _: &Event, _: RepeatCount, _: bool, _: &EventContext) -> Option<Cmd> {
        outcore_system::unbracketed_paste_goes_on().then_some(Cmd::Newline)
    }
}
